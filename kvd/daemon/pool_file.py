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
from kvd.system.mapping import punch_hole

log = logging.getLogger(__name__)

_COPY_STEP = 8 << 20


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
    # Without MFD_ALLOW_SEALING, nobody can seal it against a resize.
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
        # A surviving pool has its own capacity here, until `resize`.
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
    def is_placed(self) -> bool:
        """Whether an earlier start gave all slots their memory. A sparse copy has lost it."""
        return self._header().is_placed and self.allocated >= self._capacity

    @property
    def moving_bytes(self) -> int:
        """The bytes of the index that `resize` will hold twice, before the pool grows."""
        copies = self._header().table_copies(self.parts, self.parts.resized(self._capacity))
        return sum(size for _, _, size in copies)

    def resize(self) -> None:
        """Give a surviving pool the size of the settings. No piece may lie past that.

        Until the header's switch, nothing changes that the old size uses. `trim` frees the rest.
        """
        old, new = self.parts, self.parts.resized(self._capacity)
        size = max(os.fstat(self.fd).st_size, self._whole(new.end))
        os.ftruncate(self.fd, size)
        for source, target, length in self._header().table_copies(old, new):
            for done in range(0, length, _COPY_STEP):
                data = os.pread(self.fd, min(_COPY_STEP, length - done), source + done)
                self._write(target + done, data)
        with mmap.mmap(self.fd, self._page) as page:
            PoolHeader.switch(page, old, new)
        self.parts = new

    def trim(self) -> None:
        """Free what the pool's parts do not use, which a resize leaves, finished or not."""
        size, needed = os.fstat(self.fd).st_size, self._whole(self.parts.end)
        for start, stop in self.parts.gaps(size):
            punch_hole(self.fd, start, stop)
        if size > needed:
            with suppress(PermissionError):  # a seal; the memory is free all the same
                os.ftruncate(self.fd, needed)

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
            self._write(len(magic), header[len(magic) :])
            self._write(0, magic)
        else:
            os.pwrite(self.fd, header, 0)
        os.ftruncate(self.fd, self._whole(self.parts.end))

    def keep(self) -> None:
        if not self.path and not self._with_systemd:
            systemd.store_pool(self.fd)

    def abandon(self) -> None:
        """After a start that failed: a pool with nothing in it must not hold on to its memory."""
        if not self.survives:
            with suppress(OSError):
                os.ftruncate(self.fd, 0)

    def _header(self) -> PoolHeader:
        return PoolHeader(os.pread(self.fd, PoolHeader.SIZE, 0))

    def _whole(self, size: int) -> int:
        return -(-size // self._page) * self._page

    def _write(self, offset: int, data: bytes) -> None:
        """Write through a mapping, which hugetlbfs needs. Raises OSError if memory runs out."""
        start, stop = offset - offset % self._page, self._whole(offset + len(data))
        os.posix_fallocate(self.fd, start, stop - start)
        with mmap.mmap(self.fd, stop - start, offset=start) as pages:
            pages[offset - start : offset - start + len(data)] = data

    def _inspect(self, discard: bool) -> bool:
        """Whether there is a cache to recover."""
        size, header = os.fstat(self.fd).st_size, self._header()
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
        parts = header.parts()
        if misfit := self._misfit(self._format, self._whole(parts.end) if parts else 0, size):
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
        else:
            self.parts = parts
        return not self._loss

    def _misfit(self, version: int, needed: int, size: int) -> tuple[str, str] | None:
        if not 1 <= version <= PoolHeader.FORMAT:
            age = "newer" if version > PoolHeader.FORMAT else "unknown"
            ours = PoolHeader.FORMAT
            problem = f"has the {age} format version {version}, where this kvd has {ours}"
            return problem, "run the release that wrote it"
        if size < needed or (version == 1 and size > needed):
            return f"has a size of {size} bytes, where its header needs {needed}", "restore it"
        return None
