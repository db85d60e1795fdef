"""The store under random operations: the bytes add up, and no slot has two owners."""

import asyncio
import random
from contextlib import AsyncExitStack

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import kvd
from kvd.geometry.model import space_of
from kvd.geometry.piece import Frame
from kvd.geometry.region import Region
from kvd.geometry.shard import wants_of
from kvd.store import Leases, Pool, Store, Writers, pack_keys

KIB = 1024


def model_of(size):
    """Blocks of two heads, each of `size` bytes."""
    return kvd.Model(
        "m", block_tokens=1, layers=1, kv_heads=2, head_dim=size, dtype="uint8", planes=1
    )


def frame_of(model, heads):
    return Frame(space_of(model, None), Region(1, heads, 1), "HND")


MODELS = [model_of(size) for size in (100, 4 * KIB, 17 * KIB, 90 * KIB)]
KEYS = st.lists(st.integers(0, 30).map(lambda n: bytes([n])), min_size=1, max_size=12, unique=True)


class Books(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.store = Store(Pool(512 * KIB))
        self.writers = Writers(self.store)
        self.leases = Leases(self.store, 256 * KIB)
        self.writes, self.quarantines, self.leased = [], [], []
        self.owners = {}  # address -> what was last committed there

    @rule(model=st.sampled_from(MODELS), keys=KEYS, head=st.sampled_from([1, 2]))
    def start_write(self, model, keys, head):
        """Private, as a pull is: it never waits for another write's room."""
        frame = frame_of(model, head)
        if not any(f == frame and set(keys) & set(k) for _, _, f, k, _ in self.writes):
            self.writes.append(self.loop.run_until_complete(self._reserve(frame, keys, True)))

    @rule(model=st.sampled_from(MODELS), keys=KEYS, head=st.sampled_from([1, 2]), ok=st.booleans())
    def put(self, model, keys, head, ok):
        frame = frame_of(model, head)
        if not any(f == frame and set(keys) & set(k) for _, _, f, k, _ in self.writes):
            self.writes.append(self.loop.run_until_complete(self._reserve(frame, keys, False)))
            self.end_write(-1, "commit" if ok else "abort")

    @precondition(lambda self: self.writes)
    @rule(index=st.integers(0, 9), how=st.sampled_from(["commit", "abort", "quarantine"]))
    def end_write(self, index, how):
        stack, write, frame, keys, slots = self.writes.pop(index % len(self.writes))
        addresses = self.store.addresses(slots[0].extents).tolist()
        if how == "commit":
            write.commit(slots)
            self.owners |= {at: (frame, key) for at, key in zip(addresses, keys, strict=False)}
        elif how == "quarantine":
            self.quarantines.append((write.quarantine(), addresses, frame.size))
        self.loop.run_until_complete(stack.aclose())

    @precondition(lambda self: self.quarantines)
    @rule()
    def lift(self):
        self.quarantines.pop(0)[0].lift()

    @rule(model=st.sampled_from(MODELS), keys=KEYS, pending=st.booleans())
    def lease(self, model, keys, pending):
        async def grant():
            return await self.leases.grant(
                model, wants_of(model, ()), pack_keys(keys), 600, pending
            )

        try:
            lease = self.loop.run_until_complete(grant())
        except kvd.PoolFull:
            return
        self.leased.append((lease, keys[: lease.count]))

    @precondition(lambda self: self.leased)
    @rule()
    def release(self):
        self.leases.release(self.leased.pop(0)[0].id)

    @rule()
    def clear(self):
        self.loop.run_until_complete(self.store.clear(None))
        self.leased = [(lease, []) for lease, _ in self.leased]

    @invariant()
    def bytes_add_up(self):
        capacity, *states = usage = self.store.usage()
        assert sum(states) == capacity == 512 * KIB and min(usage) >= 0
        rounded = [len(at) * -(-size // 2048) * 2048 for _, at, size in self.quarantines]
        assert usage.quarantined == sum(rounded)
        assert self.writes or not usage.reserved
        assert self.leases.leased_bytes <= 256 * KIB

    @invariant()
    def no_slot_has_two_owners(self):
        taken = [(at, size) for _, addresses, size in self.quarantines for at in addresses]
        for _, _, frame, _, slots in self.writes:
            taken += [(at, frame.size) for at in self.store.addresses(slots[0].extents).tolist()]
        for model in MODELS:
            for key, frame, at in self._pieces(model, [bytes([n]) for n in range(31)]):
                assert self.owners[at] == (frame, key)
                taken.append((at, frame.size))
        end = self.store.pool.address
        for at, size in sorted(taken):
            assert at >= end
            end = at + size
        assert end <= self.store.pool.address + 512 * KIB

    @invariant()
    def leased_blocks_stay(self):
        for lease, keys in self.leased:
            heads = {(key, frame.region.heads) for key, frame, _ in self._pieces(lease.model, keys)}
            assert len(heads) == 2 * len(keys)

    def teardown(self):
        while self.writes:
            self.end_write(0, "abort")
        while self.quarantines:
            self.lift()
        while self.leased:
            self.release()
        self.clear()
        assert self.store.usage().free == 512 * KIB and not self.store.stored()
        # All holes have merged again.
        self.put(model_of(512 * KIB), [b"all"], 1, ok=True)
        assert self.store.usage().stored == 512 * KIB
        self.loop.close()

    async def _reserve(self, frame, keys, private):
        stack = AsyncExitStack()
        writing = self.writers.write(frame.space, pack_keys(keys), [frame.region])
        write = await stack.enter_async_context(writing)
        slots = await write.reserve(0, len(keys), [(frame, 1)], 1, private)
        return stack, write, frame, keys, slots

    def _pieces(self, model, keys):
        for run in self.store.survey(self.store.find(space_of(model, None), pack_keys(keys))):
            for key, extents in zip(keys[run.start : run.stop], run.extents, strict=True):
                for piece, at in zip(run.shape, self.store.addresses(extents), strict=True):
                    yield key, piece.frame, at


TestBooks = Books.TestCase
TestBooks.settings = settings(
    max_examples=60, stateful_step_count=60, deadline=None, derandomize=True, database=None
)


async def store_blocks(store, size, keys, writers=None):
    frame, writers = frame_of(model_of(size), 1), writers or Writers(store)
    async with writers.write(frame.space, pack_keys(keys), [frame.region]) as write:
        write.commit(await write.reserve(0, len(keys), [(frame, 1)], 1))
        return write.count


@pytest.mark.parametrize("sizes", [[10 << 20], [1 << 20, 2 << 20]])
def test_small_blocks_make_room_for_large_ones_without_emptying_the_pool(sizes):
    async def at_once(writers):
        return await asyncio.gather(*(store_blocks(store, n, [b"large"], writers) for n in sizes))

    store, keys = Store(Pool(64 << 20)), [n.to_bytes(2, "little") for n in range(16384)]
    asyncio.run(store_blocks(store, 4 * KIB, keys))
    rows = store.find(space_of(model_of(4 * KIB), None), pack_keys(keys))
    for index in random.Random(0).sample(range(len(rows)), len(rows)):
        store.use(rows[index : index + 1], 0)  # so that the victims lie scattered
    with store.hold(space_of(model_of(4 * KIB), None), rows[::4096].copy()):
        assert asyncio.run(at_once(Writers(store))) == [1] * len(sizes)
        left = store.find(space_of(model_of(4 * KIB), None), pack_keys(keys))
    assert left[::4096].all() and np.count_nonzero(left) > len(keys) // 2


@pytest.mark.parametrize("size", [16 * KIB + 1, 20_000, 70_001, (1 << 20) + 1])
def test_rounding_stays_under_15_percent(size):
    store = Store(Pool(2 << 20))
    asyncio.run(store_blocks(store, size, [b"k"]))
    assert size <= store.usage().stored < 1.15 * size
