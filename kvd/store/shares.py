"""Each tenant's share of a tier, and the account in which compiled code keeps its books."""

import asyncio
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvd.geometry.model import OPERATOR, Space
from kvd.store import eviction
from kvd.store.index.tables import ACCOUNTS

POLL_SECONDS = 0.002
_QUIET_POLLS = 3  # by then, whoever has recalled room has tried again


class Shares:
    """A tenant may use all idle room, and loses blocks to others only while it is over its share.

    The operator has what the shares leave. The accounts count in `unit` bytes.
    """

    def __init__(self, tables: Any, policy: eviction.Policy, unit: int) -> None:
        self._accounts, self._state, self._policy = tables.accounts, tables.state[0], policy
        self._unit = unit
        self._capacity = int(self._state["capacity"])
        self._numbers: dict[str, int] = {}
        self._tenants = {OPERATOR}  # those that the settings name
        self.is_shared = False  # whether there is any account but the operator's
        self.number(OPERATOR)
        self.set({})

    def set(self, shares: Mapping[str, int]) -> None:
        """Give tenants so many bytes each, and all others none. It evicts nothing."""
        self._tenants = {OPERATOR, *shares}
        self._accounts["share"] = 0
        for tenant, size in shares.items():
            self._accounts["share"][self.number(tenant)] += size // self._unit
        self._accounts["share"][0] = self._capacity - self._accounts["share"].sum()
        self._accounts["part"] = self._accounts["share"] / self._capacity

    def of(self, tenant: str) -> int:
        """A tenant's share, in bytes."""
        return int(self.account(tenant)["share"]) * self._unit

    def part(self, tenant: str) -> float:
        """A tenant's share, as a fraction of the tier."""
        return float(self.account(tenant)["part"])

    def parts(self) -> dict[str, float]:
        """The `part` of the operator, and of each tenant that the settings name."""
        return {tenant: self.part(tenant) for tenant in self._tenants}

    def equal_part(self, tenant: str) -> float:
        """A tenant's fraction of what is limited by number, such as names and leases."""
        return (tenant in self._tenants) / len(self._tenants)

    def evictions(self, tenant: str) -> int:
        """How many of a tenant's blocks have been evicted since the start."""
        return int(self.account(tenant)["evictions"])

    def number(self, tenant: str) -> int:
        """The number of a tenant's account. If they run out, the latest tenants share the last."""
        if (number := self._numbers.get(tenant)) is None:
            number = self._numbers[tenant] = min(len(self._numbers), ACCOUNTS - 1)
            if number == self._state["accounts"]:
                eviction.open_account(self._policy, number)
                self._state["accounts"] += 1
            self.is_shared = number > 0
        return number

    def account(self, tenant: str) -> Any:
        return self._accounts[self.number(tenant)]

    def prepare(self, number: int, space: Space) -> None:
        """Get ready to admit blocks of the space that has this number."""
        self._state["account_of"][number] = account = self.number(space.tenant)
        eviction.prepare(self._policy, account, number, space)

    def pins_too_much(self, tenant: str) -> bool:
        """Whether a tenant keeps more than its share from eviction."""
        return self.is_shared and (account := self.account(tenant))["pinned"] > account["share"]

    def may_recall(self, tenant: str, size: int) -> bool:
        """Whether a tenant has a right to `size` more units, and others' copies pin room."""
        account, copying = self.account(tenant), self._copying()
        copying[self.number(tenant)] = False
        return bool(account["used"] + size <= account["share"] and copying.any())

    def are_recalled(self) -> bool:
        """Whether a write waits for room that others have borrowed."""
        return self.is_shared and bool(self._state["recalls"])

    async def give_way(self, tenant: str) -> None:
        """Call it before pinning. Else a borrower's copies could overlap, and never let go."""
        quiet = 0
        while self.are_recalled() and quiet < _QUIET_POLLS:
            if (account := self.account(tenant))["used"] <= account["share"]:
                return
            quiet += not self._copying()[self.number(tenant)]
            await asyncio.sleep(POLL_SECONDS)

    def _copying(self) -> np.ndarray:
        """For each account, whether it has pins that will soon end by themselves."""
        accounts = self._accounts
        return accounts["pinned"] > accounts["leased"] + accounts["quarantined"]
