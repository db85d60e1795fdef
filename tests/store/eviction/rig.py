"""The daemon's own handlers around a store in this process: thousands of requests a second."""

import asyncio
import itertools
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np

import kvd
from kvd.client.arguments import blocks_message
from kvd.daemon.rpc.inline import InlineBlocks
from kvd.daemon.rpc.service import Service
from kvd.daemon.workers.transfers import Transfers
from kvd.geometry.shard import wants_of
from kvd.protocol import wire
from kvd.store import Leases, Pool, Store, Writers, pack_keys
from kvd.v1 import kvd_pb2 as pb

BLOCK = 4096
_numbers = itertools.count()


def model_of(name="m", blocks=1, layers=1, **group):
    """Two heads, so that two ranks can write a block."""
    size = BLOCK * blocks // 2 // layers
    return kvd.Model(
        name,
        block_tokens=1,
        layers=layers,
        kv_heads=2,
        head_dim=size,
        dtype="uint8",
        planes=1,
        **group,
    )


MODEL = model_of()


def chain(length):
    """Keys that nobody has seen."""
    return [next(_numbers).to_bytes(8, "little") for _ in range(length)]


def lru_hits(requests, pool):
    cached, hits = OrderedDict(), 0
    for keys in requests:
        hits += len(list(itertools.takewhile(cached.__contains__, keys)))
        for key in keys[::-1]:
            cached[key] = cached.pop(key, None)
        while len(cached) > pool:
            cached.popitem(last=False)
    return hits


class _NoCopies:
    dma_run = None

    async def run(self, moves, to_pool, tenant):
        pass


class Rig:
    def __init__(self, blocks):
        self.store = Store(Pool(blocks * BLOCK))
        self.leases = Leases(self.store, blocks * BLOCK)
        self._transfers = Transfers(self.store, Writers(self.store), "HND")
        self._service = Service(SimpleNamespace(store=self.store), None)
        self.tenant = ""  # whose puts and gets they are
        self._loop = asyncio.new_event_loop()
        self.run = self._loop.run_until_complete

    def __del__(self):
        self._loop.close()

    def lookup(self, keys, model=MODEL):
        request = blocks_message(model, keys, None).SerializeToString()
        return self.run(self._service.Lookup(request, None)).count

    def lease(self, keys, pending=False):
        async def grant():
            return await self.leases.grant(
                MODEL, wants_of(MODEL, ()), pack_keys(keys), 600, pending
            )

        return self.run(grant())

    def release(self, lease):
        self.leases.release(lease.id)

    def put(self, keys, model=MODEL, tp=(0, 1), layers=None):
        group = model.groups["default"]
        size = len(keys) * len(layers or group.layers) * group.head_dim * 2 // tp[1]
        self.run(self._inline(keys, model, tp, layers).put(bytes(size)))

    def save(self, keys, model=MODEL, tp=(0, 1), layers=None, group=""):
        """A put that may be declined."""
        inline = self._inline(keys, model, tp, layers, group)
        worker, request = inline._describe(np.zeros(inline.size, np.uint8), to_pool=True)
        self.run(self._transfers.run(worker, pack_keys(keys), request, True, None, True))

    def get(self, keys, model=MODEL, tp=(0, 1)):
        return pb.GetReply.FromString(self.run(self._inline(keys, model, tp).get())).loaded

    def request(self, keys):
        """As an engine does it. Returns the hits."""
        hits = self.lookup(keys)
        self.get(keys[:hits])
        self.put(keys[hits:])
        return hits

    def scan(self, blocks, length=16):
        for _ in range(blocks // length):
            self.request(chain(length))

    def there(self, keys, model=MODEL):
        """For each key, whether it has a block. Eviction does not notice the question."""
        (space,) = wants_of(model, ())
        return np.not_equal(self.store.find(space, pack_keys(keys)), 0).tolist()

    def _inline(self, keys, model, tp, layers=None, group=""):
        shard = wire.shard_message(kvd.Shard(tp=tp, layers=layers))
        message = pb.Inline(model=wire.model_message(model), shard=shard, group=group)
        return InlineBlocks(message, pack_keys(keys), self._transfers, _NoCopies(), self.tenant)
