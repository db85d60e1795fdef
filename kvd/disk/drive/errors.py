"""How a drive fails."""

import errno

from kvd.errors import Error

_CAUSES = {
    errno.ENOSPC: "it is full; free some space, or lower disk_size",
    errno.EDQUOT: "its quota is used up; raise the quota, or lower disk_size",
    errno.EFBIG: "it allows no file this large; lower disk_size, or raise `ulimit -f`",
    errno.EROFS: "it is read-only; see the kernel's log, and mount it for writing",
    errno.EACCES: "the daemon's user may not write there; give the folder to that user",
    errno.EPERM: "the daemon's user may not write there; give the folder to that user",
    errno.ENOTDIR: "it is not a folder; give disk_path a folder",
    errno.EEXIST: "it is not a folder; give disk_path a folder",
}


class DriveFailed(Error):
    """A drive is full, slow, hung, read-only or gone. What was not synced may be lost."""


class DriveRefused(DriveFailed):
    """A folder cannot be used as it is set up, and waiting will not mend that."""


def explain(error: BaseException) -> str:
    """The cause of a fault, and its cure."""
    if isinstance(error, DriveFailed):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return _CAUSES.get(error.errno, f"{error.strerror}; see the kernel's log")
    return repr(error)
