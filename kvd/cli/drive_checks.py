"""What `kvd doctor` can tell of a folder in `disk_path`, while it changes nothing there."""

import errno
import fcntl
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from kvd.cli.findings import FAIL, NOTE, OK, WARN, Finding, finding_from
from kvd.disk.drive.errors import DriveFailed, explain
from kvd.disk.drive.folder import NO_DIRECT, alignments, check_mounted
from kvd.system import limits
from kvd.system.units import format_size

_TIMEOUT = 5.0


class _Survey(NamedTuple):
    device: int
    kind: str
    free: int
    taken: int  # by the files that are there


def check_drives_in_use(drives: Sequence[Any], is_loading: bool) -> Iterator[Finding]:
    """A finding for each drive in a daemon's status."""
    for drive in drives:
        if drive.problem:
            yield finding_from(FAIL, f"{drive.path} is not in use: {drive.problem}")
        elif is_loading:
            yield Finding(NOTE, f"the index in {drive.path} is being read", "ask again soon")
        else:
            used, capacity = format_size(drive.used_bytes), format_size(drive.capacity_bytes)
            yield Finding(OK, f"{drive.path} holds {used} of {capacity}")


def check_folders(paths: Sequence[str], size: int) -> Iterator[Finding]:
    """A finding for each folder, as a daemon of this user would find it."""
    surveys = [futures.Future[_Survey]() for _ in paths]
    for path, survey in zip(paths, surveys, strict=True):
        # A thread that hangs on a drive must not keep the command from ending.
        threading.Thread(target=_survey_into, args=(Path(path), survey), daemon=True).start()
    futures.wait(surveys, _TIMEOUT)
    needed: Counter[int] = Counter()
    for path, survey in zip(paths, surveys, strict=True):
        if not survey.done():
            yield Finding(FAIL, f"{path} does not answer", "see the kernel's log")
        elif error := survey.exception():
            yield finding_from(FAIL, f"cannot use {path}: {explain(error)}")
        else:
            found = survey.result()
            is_shared = found.device in needed
            needed[found.device] += max(size - found.taken, 0)
            yield _judged(path, found, needed[found.device], is_shared)


def _judged(path: str, found: _Survey, needed: int, is_shared: bool) -> Finding:
    if needed > found.free:
        sizes = f"{format_size(needed)} more, and its file system has {format_size(found.free)}"
        who = f"{path}, with the folders before it on its drive," if is_shared else path
        return Finding(FAIL, f"{who} needs {sizes}", "lower disk_size, or free some space")
    if found.kind in ("tmpfs", "overlay"):
        what = f"{path} is on {found.kind}, which goes with a reboot or with its container"
        return Finding(WARN, what, "give disk_path a folder on a drive")
    if is_shared:
        what = f"{path} shares a file system with another folder, and each has its own write limit"
        return Finding(WARN, what, "give one folder on each drive")
    return Finding(OK, f"{path} is on {found.kind}, with O_DIRECT and room for disk_size")


def _survey_into(path: Path, result: "futures.Future[_Survey]") -> None:
    try:
        result.set_result(_survey(path))
    except Exception as error:
        result.set_exception(error)


def _survey(path: Path) -> _Survey:
    check_mounted(path)
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    with ExitStack() as opened:
        fd = os.open(nearest, os.O_RDONLY | os.O_DIRECTORY)
        opened.callback(os.close, fd)
        taken = 0
        if nearest == path:
            try:
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DriveFailed("a kvd daemon is using it; give that one's --socket") from None
            fcntl.flock(fd, fcntl.LOCK_UN)
            taken = sum(file.stat().st_blocks * 512 for file in path.iterdir() if file.is_file())
        try:
            nameless = os.open(nearest, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)
        except OSError as error:
            if error.errno == errno.EINVAL:
                raise DriveFailed(NO_DIRECT) from None
            if error.errno != errno.EOPNOTSUPP:  # NFS has O_DIRECT, but no O_TMPFILE
                raise
        else:
            opened.callback(os.close, nameless)
            alignments(nameless)
        room = os.fstatvfs(fd)
        free = room.f_bavail * room.f_frsize if room.f_blocks else 1 << 63
        return _Survey(os.fstat(fd).st_dev, limits.file_system(fd), free, taken)
