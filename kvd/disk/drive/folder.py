"""A drive's folder and files, as the operating system has them. Every call here can block."""

import ctypes
import errno
import fcntl
import logging
import os
import re
import stat
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kvd.disk.drive.errors import DriveFailed, DriveRefused
from kvd.disk.drive.kernel import ALIGN
from kvd.system import limits

log = logging.getLogger(__name__)

_FSTAB = "/etc/fstab"
_libc = ctypes.CDLL(None, use_errno=True)
_AT_EMPTY_PATH, _STATX_DIOALIGN = 0x1000, 0x2000
NO_DIRECT = (
    "its file system has no O_DIRECT, which keeps blocks out of the page cache; "
    "give disk_path a folder on ext4 (without data=journal) or XFS"
)


def alignments(fd: int) -> tuple[int, int]:
    """What O_DIRECT needs of addresses, and of offsets and lengths. See statx(2)."""
    answer = ctypes.create_string_buffer(256)
    failed = _libc.statx(fd, b"", _AT_EMPTY_PATH, _STATX_DIOALIGN, answer)
    mask, memory, sector = struct.unpack_from("I148xII", answer)
    if failed or not mask & _STATX_DIOALIGN:
        return ALIGN, ALIGN  # before Linux 6.1, and on file systems that do not say
    if not sector:
        raise DriveRefused(NO_DIRECT)  # it would silently go through the page cache
    if max(memory, sector) > ALIGN:
        raise DriveRefused(f"its sectors are larger than {ALIGN} bytes; use another drive")
    return memory, max(memory, sector)


def check_mounted(path: Path) -> None:
    """Raise if a folder belongs on a drive that fstab lists, and that is not mounted.

    Files underneath would fill another drive, and take the removals that are meant for this one.
    """
    real, mounted = path.resolve(), _points_in("/proc/self/mounts")
    listed = {p.resolve() if path.is_relative_to(p) else p for p in _points_in(_FSTAB)}
    for point in [real, *real.parents][:-1]:
        if point in mounted:
            return
        if point in listed:
            raise DriveFailed(f"{_FSTAB} lists {point}, and nothing is mounted there; mount it")


def _points_in(table: str) -> set[Path]:
    """The mount points in a file that is laid out as in fstab(5)."""
    points = re.findall(r"^[ \t]*[^#\s]\S*[ \t]+(/\S*)", limits.read(table), re.MULTILINE)
    return {Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), p)) for p in points}


class OpenFile:
    """A file that is open for direct I/O, and that only this user can open."""

    def __init__(self, folder: int, path: Path) -> None:
        self.path = path
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        foreign = f"{path.name} in it is not a plain file of the daemon's user; remove that file"
        try:
            self.fd = os.open(path.name, flags | os.O_DIRECT, 0o600, dir_fd=folder)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ELOOP, errno.EISDIR):
                raise DriveRefused(NO_DIRECT if error.errno == errno.EINVAL else foreign) from None
            raise
        try:
            self._found = found = os.fstat(self.fd)
            if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid():
                raise DriveRefused(foreign)
            if found.st_mode & 0o077:
                os.fchmod(self.fd, 0o600)
            self.memory, self.sector = alignments(self.fd)
        except BaseException:
            os.close(self.fd)
            raise
        self.size = found.st_size
        self._resizes = 0  # odd during one

    def resize(self, size: int) -> None:
        self._resizes += 1
        found, room = os.fstat(self.fd), os.fstatvfs(self.fd)
        if found.st_size < self.size:
            raise self._truncated()
        # A failed attempt would take the last free byte from everybody else, at every probe.
        if room.f_blocks and size - found.st_blocks * 512 > room.f_bavail * room.f_frsize:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            os.ftruncate(self.fd, size)
            if size and _libc.fallocate(self.fd, 0, ctypes.c_long(0), ctypes.c_long(size)):
                code = ctypes.get_errno()
                if code != errno.EOPNOTSUPP:  # as on NFS 3, where the file stays sparse
                    raise OSError(code, os.strerror(code))
        except OSError:
            with suppress(OSError):
                os.ftruncate(self.fd, min(size, self.size))
            raise
        os.fsync(self.fd)
        self.size = size
        self._resizes += 1

    def check(self) -> None:
        """Raise unless the path still leads to this file, and the file is whole."""
        resizes = self._resizes
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            found = None
        if not found or not os.path.samestat(found, self._found):
            raise DriveFailed(
                f"{self.path.name} was deleted or replaced, or its drive unmounted; "
                "keep the drive mounted, and leave kvd's files alone"
            )
        if found.st_size < self.size and resizes == self._resizes and not resizes % 2:
            raise self._truncated()

    def _truncated(self) -> DriveFailed:
        return DriveFailed(f"{self.path.name} was truncated; leave kvd's files alone")


class Folder:
    """A folder that one daemon at a time has open."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mount: Path | None = None
        self._fd: int | None = None
        self._files: list[OpenFile] = []

    def open(self, names: Sequence[str]) -> list[OpenFile]:
        # Without its mount, the same path would fill the file system underneath.
        if self._mount and not os.path.ismount(self._mount):
            raise DriveFailed(f"nothing is mounted at {self._mount} any more; mount it again")
        check_mounted(self._path)
        self._make(self._path)
        self._fd = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        if not self._mount and limits.file_system(self._fd) == "tmpfs":
            log.warning("%s is on tmpfs, so it takes disk_size of memory; use a drive", self._path)
        real = self._path.resolve()
        self._mount = next(path for path in (real, *real.parents) if os.path.ismount(path))
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DriveRefused(
                "another kvd daemon is using it, or disk_path names it twice; "
                "stop that daemon, or give each its own folder"
            ) from None
        found = os.fstat(self._fd)
        # A folder that others use too keeps its mode. The files are private anyway.
        shared = found.st_mode & stat.S_ISVTX or set(os.listdir(self._fd)) - {*names, "lost+found"}
        if found.st_mode & 0o077 and found.st_uid == os.geteuid() and not shared:
            os.fchmod(self._fd, 0o700)
        for name in names:
            self._files.append(OpenFile(self._fd, self._path / name))
        os.fsync(self._fd)
        # What a killed daemon wrote can be read, but may not be safe from a power cut yet.
        for file in self._files:
            os.fdatasync(file.fd)
        return list(self._files)

    def check(self) -> None:
        for file in self._files:
            file.check()

    def close(self) -> None:
        """Close the files, and then unlock. No call may be using them."""
        for fd in [*(file.fd for file in self._files), self._fd]:
            if fd is not None:
                with suppress(OSError):
                    os.close(fd)
        self._files, self._fd = [], None

    def _make(self, path: Path) -> None:
        """Make a folder and its parents, so that they survive a power cut."""
        if not path.is_dir():
            self._make(path.parent)
            path.mkdir(0o700, exist_ok=True)
            parent = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(parent)
            finally:
                os.close(parent)
