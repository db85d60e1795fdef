"""The blocks that were removed from this node as wrong, of which others may still have copies."""

import asyncio
import logging
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kvd.geometry.model import Space
from kvd.system.prefault import populate
from kvd.system.turns import STEP

log = logging.getLogger(__name__)

# Two Bloom filters take turns. Each mistakes about one block in a million, which costs a miss.
_BITS, _PROBES, _BLOCKS = 1 << 25, 4, 1 << 18
_FILE = np.dtype([("added", "<u8"), ("filters", "u1", (2, _BITS // 8))])
_FEW_KEYS = 32


class RemovedKeys:
    """At least each tenant's latest 262,144, in files beside the socket that outlast a restart.

    A block is noted under the `stamp` of its model's last clear, so the next clear forgets it.
    """

    def __init__(self, socket: str) -> None:
        self._socket = socket
        self._files: dict[str, np.ndarray | None] = {}  # by tenant; None until it removes a block
        self._creating = asyncio.Lock()

    async def add(self, spaces: Sequence[Space], stamp: int, keys: np.ndarray) -> None:
        for space in spaces:
            file = await self._writable(space.tenant, len(keys))
            for start in range(0, len(keys), STEP):
                bits = _bits(space, stamp, keys[start : start + STEP])
                before = int(file["added"][0]) // _BLOCKS
                file["added"] += len(bits)
                turn = int(file["added"][0]) // _BLOCKS
                current = file["filters"][0, turn % 2]
                if turn != before:
                    current[:] = 0
                np.bitwise_or.at(current, bits >> 3, (1 << (bits & 7)).astype(np.uint8))
                await asyncio.sleep(0)

    async def among(self, space: Space, stamp: int, keys: np.ndarray) -> np.ndarray:
        """The positions of the removed ones."""
        found = np.zeros(len(keys), np.bool_)
        if (file := self._file(space.tenant)) is not None:
            for start in range(0, len(keys), STEP):
                bits = _bits(space, stamp, keys[start : start + STEP])
                is_set = file["filters"][0][:, bits >> 3] >> (bits & 7) & 1
                found[start : start + STEP] = is_set.all(axis=2).any(axis=0)
                await asyncio.sleep(0)
        return np.flatnonzero(found)

    async def _writable(self, tenant: str, keys: int) -> np.ndarray:
        """A tenant's file. Many keys touch all of its pages, whose faults take milliseconds."""
        async with self._creating:
            if (file := self._file(tenant)) is None:
                file = self._files[tenant] = await asyncio.to_thread(self._created, tenant)
        if keys > _FEW_KEYS:
            await asyncio.to_thread(populate, file.ctypes.data, file.nbytes)
        return file

    def _file(self, tenant: str) -> np.ndarray | None:
        if tenant not in self._files:
            self._files[tenant] = None
            with suppress(OSError):
                self._files[tenant] = self._map(tenant, 0)
        return self._files[tenant]

    def _created(self, tenant: str) -> np.ndarray:
        try:
            return self._map(tenant, os.O_CREAT)
        except OSError as error:
            log.warning("after a restart, removed blocks may come back from peers: %s", error)
            return np.zeros(1, _FILE)

    def _map(self, tenant: str, flags: int) -> np.ndarray:
        path = f"{self._socket}.removed" + (f".{tenant}" if tenant else "")
        fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
        try:
            if os.fstat(fd).st_uid != os.geteuid():
                raise PermissionError(f"{path} is another user's")
            os.posix_fallocate(fd, 0, _FILE.itemsize)  # or a full file system would be a SIGBUS
            return np.frombuffer(mmap.mmap(fd, _FILE.itemsize), _FILE)
        finally:
            os.close(fd)


def _bits(space: Space, stamp: int, keys: np.ndarray) -> np.ndarray:
    """Each block's places in a filter: int64 [key, probe]. The files depend on this."""
    mixed = _stirred(np.frombuffer(space.identity, "<u8", 1) ^ np.uint64(stamp))
    for word in keys.T:
        mixed = _stirred(mixed ^ word)
    probes = _stirred(mixed[:, None] + np.arange(_PROBES, dtype=np.uint64))
    return (probes % np.uint64(_BITS)).astype(np.int64)


def _stirred(words: np.ndarray) -> np.ndarray:
    for _ in range(2):
        words = (words ^ words >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ words >> np.uint64(32)
