"""Moves the engine's keys when its weights change, or are given a name."""

import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any

from kvd.connectors.common.digests import digest
from kvd.connectors.common.logs import log
from kvd.connectors.vllm.identity.model_name import starts_private
from kvd.connectors.vllm.keys.keys import Keys

# Trainers number their versions alike, so versions are shared only by a run that asks for it.
PLACEHOLDER = "{weight_version}"
_SET_A_REVISION = f'Put a "revision" such as "my-run-{PLACEHOLDER}" in its settings, and call'
FIRST_VERSION = "default"  # as vLLM starts


class WeightUpdates:
    """Decides whether the engine's next keys are its own, or those of a named version.

    `reset` moves the keys, and the requests that are under way.
    """

    def __init__(
        self, config: Any, keys: Keys, revision: str | None, reset: Callable[[], bool]
    ) -> None:
        self._keys, self._reset = keys, reset
        self._shares_versions = PLACEHOLDER in (revision or "")
        self._told, self._updates_when_told = FIRST_VERSION, 0
        self._counts: Counter[int] = Counter()
        self._explained = False
        self.just_named = False  # and no request has run since, nor an opaque worker method
        if "{" in (revision or "").replace(PLACEHOLDER, ""):
            log.warning(
                "kvd: revision %r is taken as it is; did you mean %s?", revision, PLACEHOLDER
            )
        if self._shares_versions:
            keys.reset()
            log.info("kvd: this engine shares no blocks until it is told its weight version")
        elif starts_private(config, revision):
            keys.reset()
            self._explain()

    def changed(self, ranks: list[int]) -> None:
        """Takes one entry for each update that a rank has made."""
        self._counts.update(ranks)
        self._keys.updates = max(self._counts.values())
        self._describe_weights()
        self._go_private()

    def named(self, version: str) -> None:
        """Takes the weight version that the engine was told."""
        told, self._told = self._told, version
        if self._shares_versions or version != told:
            self._updates_when_told = self._keys.updates
            self._describe_weights()
        if not self._shares_versions:
            if version != told:
                self._go_private()
            return
        self.just_named = True
        if version != self._keys.version:
            self._keys.version = version
            self._reset()
            log.info("kvd: blocks are shared with the engines of weight version %r", version)

    def cache_reset(self) -> bool:
        """Moves to private keys, unless the reset is that of an update that was just named.

        Any other reset may follow a change that nobody saw.
        """
        if not self.just_named:
            return self._go_private()
        self.just_named = False
        return self._reset()

    def restored(self) -> None:
        """Parts an engine's future keys from those of other clones of its process checkpoint."""
        self._keys.launch = [secrets.token_hex(16)]

    def _describe_weights(self) -> None:
        known = self._told, self._keys.updates - self._updates_when_told
        self._keys.weights = "" if known == (FIRST_VERSION, 0) else digest(known).hex()[:32]

    def _go_private(self) -> bool:
        self._keys.version, self.just_named = None, False
        self._explain()
        return self._reset()

    def _explain(self) -> None:
        if not self._explained:
            self._explained = True
            log.warning(
                "kvd: the weights may be new, so this engine shares no blocks with others "
                "until they are named. %s update_weight_version() after each change or reset. "
                "To pause without a reset, pass clear_cache=False.",
                "Call" if self._shares_versions else _SET_A_REVISION,
            )
