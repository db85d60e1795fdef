"""A pool file, opened as the daemon opens it, and blocks whose every word says whose it is."""

import fcntl
import os
from contextlib import suppress

import numpy as np

import kvd
from kvd.daemon import pool_file, startup
from kvd.daemon.config.settings import Settings
from kvd.daemon.numa import Placement
from kvd.daemon.workers.transfers import Endpoint, Transfers
from kvd.geometry.layout import dense_tensor, layout_of
from kvd.geometry.model import space_of
from kvd.geometry.request import request_of
from kvd.store import Writers, pack_keys

LAYERS = (0, 1)


def model_of(name, dim):
    shape = {"layers": 2, "kv_heads": 1, "head_dim": dim, "dtype": "int64", "planes": 1}
    return kvd.Model(name, block_tokens=1, **shape)


# Two with slots of one size, which damage could swap, and one whose slots leave holes.
MODELS = [model_of("a", 4), model_of("b", 4), model_of("c", 300)]


def keys_of(numbers):
    """Neighbours differ in one bit, so damage to a key makes another real key."""
    return pack_keys([int(number).to_bytes(32, "little") for number in numbers])


def words_of(model, numbers):
    """[block, layer, dim]"""
    dims = np.arange(model.groups["default"].head_dim)
    owners = np.asarray(numbers) * len(MODELS) + MODELS.index(model) + 1
    return owners[:, None, None] << 16 | np.array(LAYERS)[:, None] << 12 | dims


class OpenPool:
    def __init__(self, path, size, mover):
        self.file = pool_file.claim(Settings(pool_file=str(path), pool_size=size))
        self.store = startup.open_store(size, self.file, Placement("off"))
        self.transfers = Transfers(self.store, Writers(self.store), "HND")
        self.mover = mover

    def close(self):
        fcntl.flock(self.file.fd, fcntl.LOCK_UN)  # the mapping would keep the lock
        os.close(self.file.fd)

    async def put(self, model, numbers, layers=None):
        with suppress(kvd.PoolFull):
            await self._copy(self.transfers.put, model, numbers, words_of(model, numbers), layers)

    async def served(self, model, numbers):
        """bool [block, layer]. Whatever is served must be right."""
        numbers = np.asarray(numbers)
        served = np.zeros((len(numbers), len(LAYERS)), bool)
        rows = self.store.find(space_of(model, None), keys_of(numbers))
        found = np.flatnonzero(rows)
        alike = {}
        for run in self.store.survey(rows[found]):
            alike.setdefault(run.shape, []).extend(found[run.start : run.stop])
        for chosen in alike.values():
            expected = words_of(model, numbers[chosen])
            for layer in LAYERS:
                got = np.zeros_like(expected)
                with suppress(kvd.Miss):
                    await self._copy(self.transfers.get, model, numbers[chosen], got, [layer])
                    assert (got[:, layer] == expected[:, layer]).all(), "wrong bytes were served"
                    served[chosen, layer] = True
        return served

    def check_books(self):
        usage = self.store.usage()
        assert usage.reserved == usage.quarantined == 0
        assert usage.free + usage.stored == usage.capacity
        assert usage.stored == sum(size for _, size in self.store.stored().values())

    async def _copy(self, run, model, numbers, words, layers):
        tensor = dense_tensor(words.ctypes.data, [*words.shape, 1], 8)
        layout = layout_of(space_of(model, None), kvd.Shard(), "BLDN", [[tensor]])
        count, to_pool = len(numbers), run == self.transfers.put
        request = request_of(layout, count, np.arange(count), layers, None, to_pool)
        await run(Endpoint(layout, self.mover, "inline"), keys_of(numbers), request)
