"""SGLang's radix tree, with kvd behind it."""

import time
from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

import kvd
from kvd.connectors.common.leases import Leases
from kvd.connectors.sglang.agreement import Agreement
from kvd.connectors.sglang.copies import Copier
from kvd.connectors.sglang.fills import Fills
from kvd.connectors.sglang.identity.keys import Keys
from kvd.connectors.sglang.loads import Loads
from kvd.connectors.sglang.lookups import Lookups
from kvd.connectors.sglang.prefix import Prefix
from kvd.connectors.sglang.quarantine import Quarantine
from kvd.connectors.sglang.saves import Saves
from kvd.connectors.sglang.tally import Tally


class KvdRadixCache(UnifiedRadixCache):
    """Each rank has one. All make the same calls on their trees, or their batches would differ."""

    def __init__(self, params: Any) -> None:
        self._prefixes: dict[Any, Prefix | None] = {}  # by handle; None bypasses kvd
        self._waiting: dict[Any, Any] = {}
        self._window_floor: int | None = None
        self._is_stale = False  # the tree may have KV of earlier weights
        self._is_connected = False
        self._blocks_idle: Callable[[], bool] = self.transfers_in_flight
        super().__init__(params)

    def connect(
        self,
        model: kvd.Model,
        keys: Keys,
        agreement: Agreement,
        leases: Leases | None,
        copier: Copier,
        tally: Tally,
        timeout: float,
    ) -> None:
        self.model, self.keys, self._agreement, self._copier = model, keys, agreement, copier
        self._tally, self._timeout, self._is_connected = tally, timeout, True
        self._lookups = Lookups(leases, agreement)
        self._quarantine = Quarantine(self, agreement)
        self._fills = Fills(self, model, agreement, self._lookups, copier, self._quarantine)
        self._loads = Loads(self, model, self._lookups, self._fills, tally)
        self._saves = Saves(self, model, agreement, self._lookups, copier)

    # What kvd's hooks call.

    def arrive(self, req: Any) -> None:
        """A request joins the queue, for the first time or after a retraction."""
        self._forget(req.cache_request_handle)
        self._waiting[req.cache_request_handle] = req
        if prefix := self._prefix(req):
            self._loads.arrive(prefix)

    def step(self) -> None:
        self._lookups.step()
        self._agreement.step()
        self._loads.step()

    def drain(self) -> None:
        """Gives copies a moment to end, since SGLang releases no memory while any is under way."""
        deadline = time.monotonic() + self._timeout
        while self.pp_size == 1 and self.transfers_in_flight():
            if not self._agreement.all_say(time.monotonic() < deadline):
                return
            time.sleep(0.001)
            self._lookups.step()
            self._agreement.step()

    def flush(self, flush_cache: Callable[[], bool]) -> bool:
        """No copy holds up a flush. Each keeps its slots through it."""
        if is_flushed := self._while_idle_unless(lambda: False, flush_cache):
            self._quarantine.retake_slots()
        return is_flushed

    def poll_flush(self, poll: Callable[[], Any]) -> Any:
        """A flush that may wait does so for the copies that can still succeed."""
        return self._while_idle_unless(self._has_live_copies, poll)

    def weights_change(self) -> None:
        rows = self.req_to_token_pool
        self._is_stale = any(self.total_size()) or rows.available_size() < rows.size
        self.keys.new_epoch(self._is_stale)
        self._forget_prefixes()

    # What SGLang calls.

    def check_prefetch_progress(self, handle: Any) -> bool:
        prefix = self._prefix(self._waiting[handle]) if handle in self._waiting else None
        return prefix is None or self._loads.may_run(prefix)

    def checkpoint(self, req: Any, *, up_to: int, **kwargs: Any) -> None:
        prefix = self._prefixes.get(req.cache_request_handle)
        if self._waiting.pop(req.cache_request_handle, None) and not prefix:
            self._tally.bypassed(req)
        if prefix and self.is_swa_enabled:
            self._window_floor = self._saves.window_floor(prefix, up_to)
        super().checkpoint(req, up_to=up_to, **kwargs)
        self._window_floor = None
        if prefix and not self._is_stale:
            self._loads.end(prefix)
            self._saves.start(prefix)

    def swa_retain_floor(self, req: Any, *, window: int) -> int | None:
        floors = super().swa_retain_floor(req, window=window), self._window_floor
        return min((floor for floor in floors if floor is not None), default=None)

    def claim_kv_row(self, req: Any) -> bool:
        if is_claimed := super().claim_kv_row(req):  # by a session, and no `on_release` follows
            self._forget(req.cache_request_handle)
        return is_claimed

    def on_release(self, req: Any, *, checkpointed: bool) -> None:
        super().on_release(req, checkpointed=checkpointed)
        self._forget(req.cache_request_handle)

    def _abandon_attempt(self, request: Any) -> None:
        super()._abandon_attempt(request)
        self._forget(request)

    def reset(self) -> None:
        self._forget_prefixes()
        self._is_stale = False
        if self._is_connected:
            self._orphan_copies()
        super().reset()

    def check_hicache_events(self) -> None:
        """`step` does this, since it also runs while the engine is paused."""

    def transfers_in_flight(self) -> bool:
        return self._has_live_copies() or bool(self._quarantine.copies)

    def has_pending_cache_operations(self) -> bool:
        return self._blocks_idle()

    @property
    def has_pinned_device_slots(self) -> bool:
        return True

    def release_host_resources(self) -> None:
        self._lookups.close()
        self._copier.close()
        self._tally.close()
        super().release_host_resources()

    def _has_live_copies(self) -> bool:
        return bool(self._fills.in_flight or self._saves.in_flight)

    def _while_idle_unless(self, blocks_idle: Callable[[], bool], call: Callable[[], Any]) -> Any:
        before, self._blocks_idle = self._blocks_idle, blocks_idle
        try:
            return call()
        finally:
            self._blocks_idle = before

    def _orphan_copies(self) -> None:
        self._loads.forget_fills()
        self._quarantine.forget_slots()
        saves = self._saves.orphan()
        for copy in *self._fills.orphan(), *saves:
            self._quarantine.add(copy)
        # A flush zeroes some kinds of state in place, which a save must not read.
        for copy in saves if self.is_mamba_enabled else ():
            if copy.ended() is None:
                self._copier.abandon(copy)
            while copy.ended() is None:  # only with a daemon too old to drop it
                time.sleep(0.001)

    def _prefix(self, req: Any) -> Prefix | None:
        handle = req.cache_request_handle
        if handle not in self._prefixes:
            req.refresh_fill_ids()
            chain = None if self._is_stale else self.keys.chain(req)
            self._prefixes[handle] = Prefix(req, chain) if chain else None
        return self._prefixes[handle]

    def _forget(self, handle: Any) -> None:
        self._waiting.pop(handle, None)
        if prefix := self._prefixes.pop(handle, None):
            self._loads.end(prefix)

    def _forget_prefixes(self) -> None:
        """Waiting requests get new keys when SGLang next tries them. Others save no more."""
        for prefix in filter(None, self._prefixes.values()):
            self._loads.end(prefix)
        self._prefixes.clear()
