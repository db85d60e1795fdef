"""The disk in the daemon's life: made from the settings, started, flushed and stopped."""

import logging

from kvd.daemon.config.disk import DiskSettings
from kvd.disk import MAX_DISK_SIZE, MAX_DRIVES, Disk, index_bytes
from kvd.disk.waiting import within
from kvd.errors import InvalidRequest
from kvd.store import Store
from kvd.system import limits, systemd
from kvd.system.units import MAX_SECONDS, format_size

log = logging.getLogger(__name__)

FLUSH_SECONDS = 60.0
# A small index is read in this time, so the first request finds its hits. A large one goes on.
_LOAD_SECONDS, _SMALL_INDEX = 0.5, 1 << 18
_LAST_FLUSH_SECONDS = 2.0  # engines are recomputing meanwhile
_USUAL_BLOCK = 1 << 20  # 16 tokens of an 8B model, in fp8


def check_disk(settings: DiskSettings) -> None:
    """Refuse now what the disk would refuse after the pool has been faulted in."""
    if not settings.disk_path:
        if settings.disk_size:
            log.warning("disk_size is set, and disk_path is not, so there is no disk")
    elif not settings.disk_size:
        raise InvalidRequest(
            "disk_path is set, and disk_size is not; give the most that kvd may take in each "
            "folder, as in --disk-size 2TiB"
        )
    elif settings.disk_size > MAX_DISK_SIZE or len(settings.disk_path) > MAX_DRIVES:
        raise InvalidRequest(
            f"the disk has at most {MAX_DRIVES} folders of {format_size(MAX_DISK_SIZE)} each; "
            "lower disk_size, or shorten disk_path"
        )


def usual_index_bytes(settings: DiskSettings) -> int:
    """The memory that the disk's index takes once it is full of blocks of a usual size."""
    return index_bytes(len(settings.disk_path), settings.disk_size or 0, _USUAL_BLOCK)


def report_index(settings: DiskSettings) -> None:
    """Warn if small blocks could make the index outgrow the memory that the pool has left."""
    most = index_bytes(len(settings.disk_path), settings.disk_size or 0, 1)
    _, available, limiter, cure = limits.memory()
    if most > available:
        log.warning(
            "with small blocks the disk's index grows to %s, and %s leaves %s; lower pool_size or "
            "disk_size, or %s",
            *(format_size(most), limiter, format_size(available), cure),
        )


def new_disk(settings: DiskSettings, store: Store) -> Disk | None:
    if not (settings.disk_path and settings.disk_size):
        return None
    limit = settings.disk_write_limit or settings.disk_size
    log.info(
        "the disk takes %s in each of: %s; it may write %s to each a day, and keeps blocks %s",
        format_size(settings.disk_size),
        ", ".join(settings.disk_path),
        "any amount" if limit == "off" else format_size(limit),
        f"for {settings.disk_max_age:.10g} s" if settings.disk_max_age else "at any age",
    )
    return Disk(
        store,
        settings.disk_path,
        settings.disk_size,
        write_limit=None if limit == "off" else limit,
        max_age=settings.disk_max_age,
    )


async def start_disk(disk: Disk) -> None:
    systemd.progress("opening the disk")
    await disk.start()
    if disk.records_found <= _SMALL_INDEX:
        await within(_LOAD_SECONDS, disk.loaded())


async def flush_disk(disk: Disk | None, timeout: float, tenant: str | None) -> int:
    """Returns how many of the pool's whole blocks, or a tenant's, are not on disk."""
    if not disk:
        raise InvalidRequest("the daemon has no disk; start it with disk_path and disk_size")
    if not 0 <= timeout <= MAX_SECONDS:
        raise InvalidRequest(f"a flush's timeout is {timeout}; give 0 to {MAX_SECONDS} seconds")
    return await disk.flush(timeout, tenant)


async def stop_disk(disk: Disk) -> None:
    if left := await disk.flush(_LAST_FLUSH_SECONDS):
        log.info("%d blocks are not on disk; `kvd flush` before a stop waits for them", left)
    await disk.close()
