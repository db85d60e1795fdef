"""The names of blocks that lie outside the pool, ranked by the pool's own eviction policy."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kvd.geometry.model import Space
from kvd.store import eviction
from kvd.store.eviction import Use
from kvd.store.index import hash_table, ranked
from kvd.store.index.keys import keys_in
from kvd.store.index.tables import ACCOUNT, ACCOUNTS, MARKS, MAX_IDS
from kvd.store.shares import Shares
from kvd.system.prefault import Prefault
from kvd.system.turns import STEP

_STATE = np.dtype(
    [
        (name, "i8")
        for name in ("capacity", "accounts", "names", "buckets", "block_limit", "unused_block")
    ]
    + [("salt", "i8"), ("account_of", "u1", MAX_IDS)]
)
_FIELDS = [
    ("key", "u8", 4),
    ("chain", "u4"),
    ("space", "u2"),  # 0: no block
    ("shape", "u2"),
    ("key_size", "u1"),
    ("pins", "u1"),  # any but 0 keeps it from eviction
    ("retained", "u1"),
    ("account", "u1"),
]


class Ranking:
    """Finds a block's row by its name, knows its parent, and chooses which block goes next.

    The owner numbers the spaces from 1, and sets `shape`, `pins` and its own `fields` in `rows`.
    Those are 0 in a new row, and must stay 0 in row 0, which means "none". Sizes count in
    `unit` bytes. A block takes 38 bytes beside its row.
    """

    def __init__(
        self, rows: int, capacity: int, unit: int, fields: Sequence[tuple[str, str]]
    ) -> None:
        self.rows = np.zeros(rows, _row_type(fields))
        marks, state = np.zeros(1, MARKS), np.zeros(1, _STATE)
        buckets = np.zeros(rows + 1, np.uint32)
        self._accounts = accounts = np.zeros(ACCOUNTS, ACCOUNT)  # `retained` counts blocks here
        self._tables: Any = ranked.RankedTables(
            marks, self.rows, state, accounts, self.rows, buckets
        )
        # A disk is so large that few blocks return after their eviction.
        self._policy = eviction.new_policy(rows, ghosts_per_block=0.5)
        marks["blocks"] = state["buckets"] = 1
        state["capacity"], state["block_limit"] = capacity, rows
        state["salt"] = secrets.randbits(63)
        self.shares = Shares(self._tables, self._policy, unit)
        self._prefault = Prefault(rows, [self.rows, buckets, self._policy.rows[:rows]])
        self._prefault.reach(0)

    @property
    def used_rows(self) -> int:
        """Every block's row is below this."""
        return int(self._tables.marks[0]["blocks"])

    def prepare(self, number: int, space: Space) -> None:
        """Say which space a number stands for."""
        self.shares.prepare(number, space)

    def find(self, number: int, keys: np.ndarray) -> np.ndarray:
        """The row of each packed key, or 0."""
        rows = np.zeros(len(keys), np.int64)
        hash_table.find_all(self._tables, number, np.require(keys, requirements=["C", "W"]), rows)
        return rows

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """The packed key in each row."""
        return keys_in(self.rows, rows)

    def admit(self, numbers: np.ndarray | int, keys: np.ndarray, pins: int) -> np.ndarray:
        """A row for each key: a new one with `pins` if need be, or 0 if there is none left."""
        rows, spaces = np.zeros(len(keys), np.int64), np.full(len(keys), numbers, np.int64)
        keys = np.require(keys, requirements=["C", "W"])
        ranked.admit(self._tables, self._policy, spaces, keys, pins, rows)
        self._prefault.reach(self.used_rows)
        return rows

    def expect(self, number: int, keys: np.ndarray) -> int:
        """Note a request for a chain, as `Store.expect` does. Returns `use`'s `growth`."""
        keys = np.require(keys, requirements=["C", "W"])
        count = ranked.leading(self._tables, number, keys)
        if count == len(keys):
            return 0
        account = int(self._tables.state["account_of"][0, number])
        return eviction.expect(self._tables, self._policy, account, number, keys, count)

    def use(self, rows: np.ndarray, kind: Use, growth: int) -> None:
        """Note that a request touched these blocks, in this order."""
        growth = eviction.UNKNOWN if kind in (Use.PUT, Use.GET) else growth
        eviction.use(self._tables, self._policy, rows, int(kind), growth, time.monotonic_ns())

    def release(self, rows: np.ndarray) -> None:
        """Take the pins off these blocks. They age from now, and the last goes first."""
        self.rows["pins"][rows] = 0
        # The policy takes the first row's fate for that of all, and these need not be one chain.
        chain = np.append(0, rows)
        eviction.release(self._tables, self._policy, chain, 0, False, time.monotonic_ns())

    def advance(self, tenant: str, amount: int) -> None:
        """Note that a tenant has written so much. That is the policy's clock."""
        eviction.advance(self._tables, self.shares.number(tenant), amount)

    def set_used(self, used: Mapping[str, int]) -> None:
        """Say how much each tenant has. Call it before `evict` and `excess`."""
        self._accounts["used"] = 0
        for tenant, amount in used.items():
            self.shares.account(tenant)["used"] += amount

    def excess(self) -> np.ndarray:
        """For each number of an account, how far it is over its share."""
        return self._accounts["used"] - self._accounts["share"]

    def returned(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether its block has been used again since it was first put."""
        return eviction.returned(self._policy, rows)

    def parents(self, rows: np.ndarray) -> np.ndarray:
        """The row of each block's parent, or 0."""
        return eviction.parents(self._policy, rows)

    def link(self, rows: np.ndarray, parents: np.ndarray) -> None:
        """Give blocks their parents. 0 changes nothing."""
        eviction.link_all(self._tables, self._policy, rows, parents)

    def orphans(self, rows: np.ndarray, seen: np.ndarray | None = None) -> np.ndarray:
        """For each row, whether some block before it in its chain has been dropped.

        Calls that share `seen`, a zeroed byte for each row, miss what is dropped between them.
        """
        orphans = np.zeros(len(rows), np.bool_)
        seen = np.zeros(self.used_rows, np.uint8) if seen is None else seen
        ranked.find_orphans(self._tables, self._policy, rows, seen, orphans)
        return orphans

    def set_retained(self, rows: np.ndarray, retained: np.ndarray) -> None:
        """Say for each block whether it goes last. That holds for up to half of all blocks."""
        ranked.set_retained(self._tables, self._policy, rows, retained)

    def evict(
        self, tenant: str, wanted: int, sizes: np.ndarray, amount: int
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Drop up to `amount` of `sizes[shape]`, if it is quickly done, for a tenant's `wanted`.

        Returns the rows, what stood in those, and whether that leaves orphans.
        """
        self._accounts["retention_limit"] = self._accounts["names"] // 2
        rows, former = np.empty(STEP, np.int64), np.empty(STEP, self.rows.dtype)
        claimant = self.shares.number(tenant)
        count, orphaned = ranked.evict(
            self._tables, self._policy, claimant, wanted, sizes, amount, rows, former
        )
        return rows[:count].copy(), former[:count], orphaned

    def drop(self, rows: np.ndarray, evicted: bool) -> bool:
        """Free these rows, which must differ. Returns whether that leaves orphans."""
        children = int(self._policy.rows["children"][rows].sum())
        orphaned = children > 0 and children > np.isin(self.parents(rows), rows).sum()
        ranked.drop(self._tables, self._policy, rows, evicted)
        return bool(orphaned)

    def unlearn(self) -> None:
        """Forget what the traffic so far has shown."""
        eviction.unlearn(self._policy)


def _row_type(fields: Sequence[tuple[str, str]]) -> np.dtype:
    """A packed row. For the policy, a block with a name has a piece, and a retention is a lease."""
    plain: Any = np.dtype([*_FIELDS, *fields])
    layout = {**plain.fields, "first": plain.fields["space"], "leases": plain.fields["retained"]}
    formats, offsets = zip(*layout.values(), strict=True)
    described: Any = {"names": list(layout), "formats": formats, "offsets": offsets}
    return np.dtype(described | {"itemsize": plain.itemsize})
