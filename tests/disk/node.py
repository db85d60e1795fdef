"""A store and its disk in the test's process, with a daemon's puts, pulls and gets."""

import asyncio
import ctypes
import functools
import time
from contextlib import asynccontextmanager

import numpy as np

import kvd
from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.workers.transfers import Endpoint, Transfers
from kvd.disk import Disk
from kvd.disk.backlog import WAITING, WRITING
from kvd.fetch.fetcher import Fetcher
from kvd.fetch.pull import Pull
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.request import request_of
from kvd.geometry.shard import wants_of
from kvd.store import Pool, Store, Writers, pack_keys

MIB = 1 << 20
_mover = functools.cache(lambda: CpuMover(1))

# Hundreds of nodes start here. With M_MMAP_THRESHOLD fixed, glibc need not zero their tables.
ctypes.CDLL(None).mallopt(-3, MIB)


class Prompt:
    """Random blocks of `kib` each. Another `version` has the same names, and other bytes."""

    def __init__(self, name, count, kib=8, model="m", version=0):
        self.name, self.count = f"{name}.{version}", count
        shape = {"layers": 1, "kv_heads": 2, "head_dim": kib << 9, "planes": 1}
        self.model = kvd.Model(f"{model}-{kib}", block_tokens=1, dtype="uint8", **shape)
        self.space = space_of(self.model, None)
        self.keys = pack_keys([f"{name}/{number}".encode() for number in range(count)])
        rng = np.random.default_rng(list(self.name.encode()))
        self.data = rng.integers(0, 256, (count, 2, kib << 9), np.uint8)

    def __repr__(self):
        return self.name


class Node:
    def __init__(self, paths, size, pool, options):
        self.store = Store(Pool(pool))
        self.disk = Disk(self.store, paths, size, **options)
        writers = Writers(self.store)
        self._fetcher = Fetcher(self.store, writers, max_pulls=8)
        self._transfers = Transfers(self.store, writers, "HND")

    async def put(self, prompt, tp=1):
        for rank, heads in enumerate(np.split(prompt.data, tp, axis=1)):
            await self._copy(self._transfers.put, prompt, prompt.keys, heads.copy(), (rank, tp))

    async def save(self, prompt, tp=1):
        await self.put(prompt, tp)
        assert await self.disk.flush(60) == 0

    async def pull(self, prompt, start=0):
        """The bytes of the blocks that a pull and a get give, from `start` on."""
        wants, keys = wants_of(prompt.model, ()), prompt.keys[start:]
        async with Pull(self.store, prompt.model, wants, keys, [self.disk.source()]) as pull:
            await pull.wait_for_all_offers()
            await pull.fetch(self._fetcher)
            return await self.get(prompt, start)

    async def get(self, prompt, start=0):
        keys = prompt.keys[start:]
        data = np.zeros_like(
            prompt.data[: await self.store.prefix_length(wants_of(prompt.model, ()), keys)]
        )
        if len(data):
            await self._copy(self._transfers.get, prompt, keys[: len(data)], data, (0, 1))
        return data

    async def restores(self, prompt):
        """How many blocks come back into an empty pool. All of them must be right."""
        await self.store.clear(None)
        data = await self.pull(prompt)
        assert np.array_equal(data, prompt.data[: len(data)]), f"wrong bytes in {prompt}"
        return len(data)

    async def remove(self, prompt, start=0):
        await self.store.remove([prompt.space], prompt.keys[start:])
        await self.disk.remove([prompt.space], prompt.keys[start:])

    async def clear(self, model_name=None):
        await self.store.clear(model_name)
        await self.disk.clear(model_name)

    def on_disk(self, prompt):
        return np.flatnonzero(self.disk.has_whole(prompt.space, prompt.keys)).tolist()

    @property
    def problems(self):
        return [drive.problem for drive in self.disk.stats().drives if drive.problem]

    async def _copy(self, move, prompt, keys, array, tp):
        tensors = [[dense_tensor(array.ctypes.data, [len(array), 1, *array.shape[1:]], 1)]]
        layout = layout_of(prompt.space, kvd.Shard(tp=tp), "BNHD", tensors)
        request = request_of(layout, len(keys), np.arange(len(keys)), None, None, False)
        await move(Endpoint(layout, _mover(), "inline"), keys, request)


@asynccontextmanager
async def running(paths, size=MIB, pool=2 * MIB, **options):
    node = Node(paths, size, pool, options)
    try:
        await node.disk.start()
        await node.disk.loaded()
        yield node
        pins = node.disk._blocks.rows["pins"][: node.disk.used_rows]
        assert node.disk.stats().backlog_blocks == np.isin(pins, (WAITING, WRITING)).sum()
    finally:
        await node.disk.close()


async def until(condition, what="the condition"):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited a minute for {what}"
        await asyncio.sleep(0.002)


def in_loop(test):
    """Makes a test of a coroutine function."""

    @functools.wraps(test)
    def run(**arguments):
        asyncio.run(test(**arguments))

    return run
