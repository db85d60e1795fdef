"""Digests of values and of whole files. A file's digest is remembered until the file changes."""

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from blake3 import blake3

from kvd.connectors.common.logs import log

MIB = 1 << 20
# Files that together are no larger go by their SHA-256, as the names of stored blocks do. Larger
# ones go by BLAKE3, in parts, which is several times as fast on one core and can use all of them.
SHA256_UP_TO = 1 << 30
PART = 64 * MIB
THREADS = 32
SECOND = 10**9


def digest(value: Any) -> bytes:
    """The SHA-256 of a value's JSON, which delimits each field, so no value can pose as another."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).digest()


class DigestCache(NamedTuple):
    """Hashes files, and keeps the digests of large ones under `root` for all engines of the node.

    `setting` is the engine's name for `root`, for the warning if it cannot be written.
    """

    root: Path
    setting: str

    def digests(self, files: Sequence[Path]) -> list[str]:
        """The digest of all of each file. Raises OSError if one changes while it is read."""
        small = sum(file.stat().st_size for file in files) <= SHA256_UP_TO
        return [self._digest(file, _sha256 if small else _blake3) for file in files]

    def _digest(self, file: Path, method: Callable[[int, int], str]) -> str:
        with file.open("rb") as source:
            fd = source.fileno()
            stat = os.fstat(fd)
            worth_keeping = stat.st_size > MIB and _is_settled(stat)
            name = [method.__name__, file.resolve(), stamp(stat), _samples(fd, stat.st_size)]
            with self._entry(name) if worth_keeping else contextlib.nullcontext() as entry:
                if entry and len(known := entry.read()) == 64:
                    return known.decode()
                began, found = time.monotonic(), method(fd, stat.st_size)
                if (took := time.monotonic() - began) > 1:
                    log.info("kvd: hashed %r in %.1f s", str(file), took)
                if stamp(file.stat()) != stamp(stat):
                    raise OSError(f"{file} changed while it was read")
                if entry:
                    with contextlib.suppress(OSError):  # a full disk only costs time
                        entry.truncate(0)
                        entry.write(found.encode())
                return found

    @contextlib.contextmanager
    def _entry(self, name: Any) -> Iterator[IO[bytes] | None]:
        """The file that keeps one digest. It is locked, so engines that start at once hash once."""
        folder = self.root / "kvd" / "digests"
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                entry = stack.enter_context(open(folder / digest(name).hex(), "a+b", buffering=0))
                fcntl.flock(entry, fcntl.LOCK_EX)
                entry.seek(0)
            except OSError as error:
                _warn_unkept(folder, error.strerror, self.setting)
                entry = None
            yield entry


def stamp(stat: os.stat_result) -> tuple[int, ...]:
    """What tells a file's versions apart. Programs can set the mtime back, but not the ctime."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _is_settled(stat: os.stat_result) -> bool:
    """Whether a further write would get another ctime: a file system's clock moves in ticks."""
    tick = SECOND // 50 if stat.st_ctime_ns % SECOND else 2 * SECOND
    return time.time_ns() - stat.st_ctime_ns > tick


def _samples(fd: int, size: int) -> str:
    """A few of a file's pages, for disk images whose build gives all files one ctime."""
    offsets = range(0, size, max(size // 16, MIB))
    return hashlib.sha256(b"".join(os.pread(fd, 4096, at) for at in offsets)).hexdigest()


@cache
def _warn_unkept(folder: Path, cause: str, setting: str) -> None:
    log.warning(
        "kvd: cannot keep digests in %s (%s), so each start reads the weights once more. "
        "Set %s to a folder that the engine may write.",
        folder,
        cause,
        setting,
    )


def _sha256(fd: int, size: int) -> str:
    return _feed(hashlib.sha256(), fd, 0, size).hexdigest()


def _blake3(fd: int, size: int) -> str:
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), THREADS), "kvd-hash") as threads:
        parts = threads.map(partial(_blake3_part, fd, size), range(0, size, PART))
        return blake3(b"".join(parts)).hexdigest()


def _blake3_part(fd: int, size: int, start: int) -> bytes:
    return _feed(blake3(), fd, start, min(start + PART, size)).digest()


def _feed(state: Any, fd: int, start: int, end: int) -> Any:
    buffer = memoryview(bytearray(MIB))
    while start < end and (count := os.preadv(fd, [buffer[: end - start]], start)):
        state.update(buffer[:count])
        start += count
    return state
