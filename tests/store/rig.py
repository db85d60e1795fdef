"""A store in the test's process, on a clock of its own. Slots are reserved, but never touched."""

import asyncio
from contextlib import AsyncExitStack

import kvd
from kvd.geometry.model import space_of
from kvd.geometry.piece import frames_of
from kvd.geometry.shard import want_of, wants_of
from kvd.protocol import wire
from kvd.store import Leases, Pool, Store, Writers, pack_keys

KIB, MIB = 1 << 10, 1 << 20
WHOLE = (0, 1)


def model_of(size, name="m", layers=1, **group):
    """Blocks of `size` bytes, in eight heads."""
    shape = {"layers": layers, "kv_heads": 8, "head_dim": size // 8 // layers, "planes": 1}
    return kvd.Model(name, block_tokens=1, dtype="uint8", **shape | group)


def of_tenant(tenant, model):
    return wire.model_from(wire.model_message(model), tenant)


def numbered(count, start=0):
    return [b"%d" % n for n in range(start, start + count)]


class _Loop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now


class Rig:
    def __init__(self, size, lease_limit=0.9, fd=None):
        self.store = Store(Pool(size, fd))
        self.leases = Leases(self.store, int(size * lease_limit))
        self._writers = Writers(self.store)
        self._loop = _Loop()
        self.run = self._loop.run_until_complete

    def __del__(self):
        self._loop.close()

    def wait(self, seconds):
        self._loop.now += seconds
        self.run(asyncio.sleep(0))

    def start_write(self, model, keys, tp=WHOLE, private=False, group=None, layers=None):
        """(write, slots, a function that ends it)"""
        space, stack = space_of(model, group), AsyncExitStack()
        region = want_of(space, kvd.Shard(tp, layers)).region
        parts = [(frame, frame.region.layers) for frame in frames_of(space, region, "HND", None)]
        write = self.run(
            stack.enter_async_context(self._writers.write(space, pack_keys(keys), [region]))
        )
        try:
            slots = self.run(write.reserve(0, len(keys), parts, 1, private))
        except kvd.PoolFull:
            self.run(stack.aclose())
            raise
        return write, slots, lambda: self.run(stack.aclose())

    def put(self, model, keys, tp=WHOLE, **options):
        """Returns how many were stored."""
        write, slots, end = self.start_write(model, keys, tp, **options)
        write.commit(slots)
        count = write.count
        end()
        return count

    def lease(self, model, keys, tp=WHOLE, **options):
        async def grant():
            wants = wants_of(model, (kvd.Shard(tp=tp),))
            return await self.leases.grant(model, wants, pack_keys(keys), **options)

        return self.run(grant())

    def lookup(self, model, keys, tp=WHOLE):
        wants = wants_of(model, (kvd.Shard(tp=tp),))
        return self.run(self.store.prefix_length(wants, pack_keys(keys)))

    def remove(self, model, keys):
        return self.run(self.store.remove(wants_of(model, ()), pack_keys(keys)))

    def books(self):
        """All that a refusal must leave as it is."""
        store, leases = self.store, self.leases
        return store.usage(), store.stored(), store.evictions, leases.leased_bytes, {*leases.live}
