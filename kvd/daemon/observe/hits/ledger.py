"""Serves Describe and Report, and keeps each tenant's count of tokens."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import prometheus_client
from cachetools import LRUCache

from kvd.daemon.observe.hits.descriptions import (
    Description,
    DescriptionFile,
    description_of,
    key_of,
)
from kvd.daemon.observe.hits.evicted import Evicted
from kvd.daemon.observe.hits.misses import explain_miss
from kvd.daemon.observe.hits.near_matches import Stored, near_matches, parts_of, stored_models
from kvd.disk import Disk
from kvd.geometry.model import OPERATOR, Model, Space, tenant_of
from kvd.geometry.shard import Wants
from kvd.protocol import hits
from kvd.store import Store
from kvd.v1 import kvd_pb2 as pb

MAX_MODELS = 64  # that are described, for each tenant
_RUNNING_FOR = 10.0  # seconds after a report

_HIT = prometheus_client.Counter(
    "kvd_hit_tokens", "Tokens that engines loaded in place of computing them.", ["tenant", "tier"]
)
_HANDED_OFF = prometheus_client.Counter(
    "kvd_handoff_tokens", "Tokens that decode engines loaded from prefill.", ["tenant"]
)
_MISSED = prometheus_client.Counter(
    "kvd_missed_tokens", "Tokens of whole blocks that engines computed.", ["tenant", "cause"]
)


@dataclass
class _Use:
    """What a model's engines have reported."""

    at: float = -np.inf
    tokens: hits.Tokens = field(default_factory=Counter)


class _Account:
    """All that is known of one tenant."""

    def __init__(self, tenant: str) -> None:
        self.tokens: hits.Tokens = Counter()
        self.described: dict[str, Description] = {}  # the oldest first
        self.uses: LRUCache[str, _Use] = LRUCache(2 * MAX_MODELS)
        self.counters = {
            hits.HANDED_OFF: _HANDED_OFF.labels(tenant),
            **{("hit", tier): _HIT.labels(tenant, tier) for tier in hits.TIERS},
            **{("missed", cause): _MISSED.labels(tenant, cause) for cause in hits.CAUSES},
        }

    def is_running(self, key: str) -> bool:
        return key in self.uses and time.monotonic() - self.uses[key].at < _RUNNING_FOR


class Ledger:
    """The node's hits and misses. Nothing of one tenant's shows in another's answers."""

    def __init__(self, store: Store, disk: Disk | None, tenants: Iterable[str]) -> None:
        self._store, self._disk = store, disk
        self._evicted = Evicted({"pool": store, "disk": disk} if disk else {"pool": store})
        self._accounts = {tenant: _Account(tenant) for tenant in (OPERATOR, *tenants)}
        self._files: list[DescriptionFile] = []

    def keep_descriptions(self, socket: str, drives: Sequence[str]) -> None:
        """Beside the socket they last as long as a pool can, and on a drive as its blocks do."""
        paths = [Path(f"{socket}.models"), *(Path(drive, "models.json") for drive in drives)]
        self._files = [DescriptionFile(path, self._recall) for path in paths]

    def explain(self, wants: Wants, keys: np.ndarray, count: int, tiers: bytes) -> pb.Explanation:
        """Explain a pull that has found `count` keys."""
        self._evicted.start()
        if count == len(keys):
            return pb.Explanation(tiers=tiers)
        lost, cause = explain_miss(self._store, self._disk, self._evicted, wants, keys, count)
        return pb.Explanation(tiers=tiers, lost=lost, cause=cause)

    def describe(self, model: Model, request: pb.DescribeRequest) -> pb.DescribeReply:
        new = description_of(model, request)
        account = self._account(new.tenant)
        if account.described.get(new.key) != new:
            account.described.pop(new.key, None)
            account.described[new.key] = new
            self._trim(new.tenant, new.key)
            self._save()
        return pb.DescribeReply(near_matches=near_matches(new, self._stored(new.tenant)))

    def report(self, model: Model, request: pb.ReportRequest) -> pb.ReportReply:
        self._evicted.start()
        account, key = self._account(tenant_of(model)), key_of(model)
        use = account.uses.setdefault(key, _Use())
        use.at = time.monotonic()
        for outcome, count in hits.tokens_from(request.tokens).items():
            use.tokens[outcome] += count
            account.tokens[outcome] += count
            account.counters[outcome].inc(count)
        return pb.ReportReply(described=key in account.described)

    def add_to(self, reply: pb.StatusReply, asker: str) -> None:
        """Add what a tenant may see to a status. The operator sees all."""
        total: hits.Tokens = Counter()
        for tenant, account in self._accounts.items():
            if asker not in (OPERATOR, tenant):
                continue
            total += account.tokens
            if reply.tenants:
                reply.tenant_tokens[tenant].CopyFrom(hits.tokens_message(account.tokens))
            stored = self._stored(tenant) if account.described else []
            with_blocks = {description.key for description, _ in stored}
            for key, one in account.described.items():
                if (running := account.is_running(key)) or key in with_blocks:
                    reply.described.add(
                        model=one.model,
                        title=one.title,
                        tenant=tenant,
                        parts=[pb.Part(name=n, value=v) for n, v in parts_of(one).items()],
                        running=running,
                        tokens=hits.tokens_message(account.uses.get(key, _Use()).tokens),
                        near_matches=near_matches(one, stored) if running else (),
                    )
        reply.tokens.CopyFrom(hits.tokens_message(total))

    def titles(self) -> dict[str, str]:
        """The name that its user gave each space's model, by the space's identity in hex."""
        return {space: one.title for one in self._all_described() for space in one.spaces}

    def _account(self, tenant: str) -> _Account:
        if tenant not in self._accounts:  # one that has left the settings may still have blocks
            self._accounts[tenant] = _Account(tenant)
        return self._accounts[tenant]

    def _all_described(self) -> list[Description]:
        return [one for account in self._accounts.values() for one in account.described.values()]

    def _stored(self, tenant: str) -> Stored:
        blocks: dict[Space, int] = {}
        for stored in self._store.stored(), self._disk.stored() if self._disk else {}:
            for space, (count, _) in stored.items():
                if space.tenant == tenant:
                    blocks[space] = max(count, blocks.get(space, 0))
        return stored_models(self._account(tenant).described.values(), blocks)

    def _trim(self, tenant: str, spared: str = "") -> None:
        """Forget the descriptions that are too many: first those with no engine, and no blocks."""
        account = self._account(tenant)
        if (excess := len(account.described) - MAX_MODELS) > 0:
            stored = {description.key for description, _ in self._stored(tenant)}
            worth = {
                k: (k == spared, account.is_running(k), k in stored) for k in account.described
            }
            for key in sorted(worth, key=worth.__getitem__)[:excess]:
                del account.described[key]

    def _recall(self, found: list[Description]) -> None:
        for one in found:
            self._account(one.tenant).described.setdefault(one.key, one)
        for tenant in {one.tenant for one in found}:
            self._trim(tenant)
        self._save()

    def _save(self) -> None:
        everything = self._all_described()
        for file in self._files:
            file.write(everything)
