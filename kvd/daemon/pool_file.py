"""The file in which a pool outlives its daemon: a path, or a memfd in systemd's fd store."""

import fcntl
import logging
import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kvd.daemon.config.settings import Settings
from kvd.errors import InvalidRequest, Unavailable
from kvd.store import PoolHeader
from kvd.system import limits, systemd
from kvd.system.units import format_size

log = logging.getLogger(__name__)


def claim(settings: Settings) -> "PoolFile | None":
    """Open and lock the pool's file, if it is to have one. Nothing in it changes."""
    stored = systemd.stored_pool()
    if settings.pool_file:
        fd = _open(settings.pool_file, os.O_RDWR | os.O_CREAT)
        try:
            _lock(fd, settings.pool_file)
            file = PoolFile(fd, settings.pool_file, settings)
        except BaseException:
            os.close(fd)
            raise
        if stored is not None:
            log.warning("pool_file is set, so the pool in systemd's fd store is dropped")
            systemd.drop_pool()
            os.close(stored)
        return file
    if stored is None and not systemd.has_fd_store():
        return None
    return PoolFile(os.memfd_create("kvd-pool") if stored is None else stored, None, settings)


@contextmanager
def preview(settings: Settings) -> Iterator["PoolFile | None"]:
    """The pool file as `claim` would find it, without locking or creating it."""
    if not (path := settings.pool_file):
        yield None
        return
    if os.path.lexists(path):
        fd = _open(path, os.O_RDONLY)
    else:
        fd = _open(path, os.O_RDWR | os.O_TMPFILE, os.path.dirname(os.path.abspath(path)))
    try:
        yield PoolFile(fd, path, settings)
    finally:
        os.close(fd)


def _open(path: str, flags: int, folder: str | None = None) -> int:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise OSError(0, "it is not a regular file")
        return os.open(folder or path, flags, stat.S_IRUSR | stat.S_IWUSR)
    except OSError as error:
        raise InvalidRequest(
            f"cannot open the pool file {path} ({error.strerror}); "
            "name a file in a folder on tmpfs or hugetlbfs that kvd's user may write"
        ) from None


def _lock(fd: int, path: str) -> None:
    # Anyone can leave a file in /dev/shm, and would then read and write the cache.
    if os.fstat(fd).st_uid not in (0, os.geteuid()):
        raise InvalidRequest(
            f"the pool file {path} belongs to another user; chown it, or choose another --pool-file"
        )
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Unavailable(
            f"another kvd is using the pool file {path}; stop it, or choose another --pool-file"
        ) from None


class PoolFile:
    """Raises InvalidRequest for a file that must not be overwritten."""

    def __init__(self, fd: int, path: str | None, settings: Settings) -> None:
        self.fd, self.path = fd, path
        self.name = f"the pool file {path}" if path else "the pool in systemd's fd store"
        self.kind = limits.file_system(fd) if path else "memfd"
        self._capacity = settings.pool_size
        self._page = os.fstatvfs(fd).f_bsize if self.kind == "hugetlbfs" else mmap.PAGESIZE
        self.parts = PoolHeader.usual_parts(self._capacity)
        self._format = PoolHeader.FORMAT
        self._with_systemd = bool(os.fstat(fd).st_size) and not path
        self._loss: str | None = None
        self.survives = self._inspect(settings.discard_unfit_pool)

    @property
    def in_memory(self) -> bool:
        return self.kind in ("memfd", "tmpfs", "hugetlbfs")

    @property
    def allocated(self) -> int:
        return os.fstat(self.fd).st_blocks * 512

    @property
    def _size(self) -> int:
        return -(-self.parts.end // self._page) * self._page

    def upgrade(self) -> None:
        """Make a surviving pool of format 1 one of format 2. Only its header changes."""
        if self._format == PoolHeader.FORMAT:
            return
        with mmap.mmap(self.fd, self._page) as page:
            PoolHeader.upgrade(page, self.parts)
        self._format = PoolHeader.FORMAT
        log.info(
            "%s now has format %d, which earlier releases refuse", self.name, PoolHeader.FORMAT
        )

    def reset(self, loss: str | None = None) -> None:
        """Make it an empty pool. Wherever this is cut short, the next start knows the file."""
        if loss := loss or self._loss:
            log.warning("%s %s; starting empty", self.name, loss)
        self.survives, self._format = False, PoolHeader.FORMAT
        self.parts = PoolHeader.usual_parts(self._capacity)
        header, magic = PoolHeader.new(self._capacity, limits.boot_id()).data, PoolHeader.MAGIC
        os.ftruncate(self.fd, 0)
        if self.kind == "hugetlbfs":  # which has no write()
            os.posix_fallocate(self.fd, 0, self._page)
            with mmap.mmap(self.fd, self._page) as page:
                page[len(magic) : len(header)] = header[len(magic) :]
                page[: len(magic)] = magic
        else:
            os.pwrite(self.fd, header, 0)
        os.ftruncate(self.fd, self._size)

    def keep(self) -> None:
        if not self.path and not self._with_systemd:
            systemd.store_pool(self.fd)

    def abandon(self) -> None:
        """After a start that failed: a pool with nothing in it must not hold on to its memory."""
        if not self.survives:
            with suppress(OSError):
                os.ftruncate(self.fd, 0)

    def _inspect(self, discard: bool) -> bool:
        """Whether there is a cache to recover."""
        size = os.fstat(self.fd).st_size
        header = PoolHeader(os.pread(self.fd, PoolHeader.SIZE, 0))
        if self.kind == "hugetlbfs":
            half_made = size == self._page and header.magic in (header.MAGIC, b"")
        else:
            half_made = header.LEAST_SIZE <= size <= header.SIZE and header.magic == header.MAGIC
        if not size or half_made:
            return False
        remove = "remove it" if self.path else "stop the service, or `systemctl clean` its fdstore"
        if header.magic != header.MAGIC:
            raise InvalidRequest(
                f"{self.name} is not a kvd pool, and is left untouched; "
                f"choose another --pool-file, or {remove}"
            )
        self._format = header.format
        parts = header.parts(self._capacity)
        self.parts = parts or self.parts
        if misfit := self._misfit(self._format, header.capacity, size):
            self._loss, cure = misfit
            if not discard:
                raise InvalidRequest(
                    f"{self.name} {self._loss}, and is left untouched; {cure}. To start with "
                    f"an empty cache, set discard_unfit_pool (--discard-unfit-pool), or {remove}"
                )
        elif not parts:
            self._loss = "is damaged (its header does not say where its parts lie)"
        elif header.boot_id != (boot := limits.boot_id()) or not (boot or self.in_memory):
            self._loss = "may not have survived a reboot whole"
        return not self._loss

    def _misfit(self, version: int, capacity: int, size: int) -> tuple[str, str] | None:
        if not 1 <= version <= PoolHeader.FORMAT:
            age = "newer" if version > PoolHeader.FORMAT else "unknown"
            ours = PoolHeader.FORMAT
            problem = f"has the {age} format version {version}, where this kvd has {ours}"
            return problem, "run the release that wrote it"
        if capacity != self._capacity:
            sizes = f"{format_size(capacity)}, where pool_size is {format_size(self._capacity)}"
            return f"has a size of {sizes}", f"set pool_size = {capacity}"
        if size < self._size or (version == 1 and size > self._size):
            return f"has a size of {size} bytes, where its header needs {self._size}", "restore it"
        return None
