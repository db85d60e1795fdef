"""From the settings to a store that is ready: check for memory, recover, and fault the pool in."""

import logging
import os
import time

from kvd.daemon.config.settings import Settings
from kvd.daemon.numa import Placement
from kvd.daemon.pool_file import PoolFile
from kvd.errors import InvalidRequest, Unavailable
from kvd.peer.access import Access
from kvd.peer.directory.settings import endpoint_of
from kvd.store import LEAST_INDEX_BYTES, MAX_CAPACITY, Pool, Store
from kvd.system import limits, systemd
from kvd.system.units import format_size

log = logging.getLogger(__name__)

_HEADROOM = 64 << 20  # what the daemon still needs for itself once it has loaded its code
_PAGE_TABLE_SHARE = 512
_LOG_SECONDS = 5.0


def check_peers(settings: Settings) -> None:
    """Refuse now what the cluster would refuse after the pool has been faulted in."""
    Access(settings)
    if settings.directory:
        endpoint_of(settings)


def check_room(capacity: int, file: PoolFile | None, placement: Placement, disk_index: int) -> None:
    """Too little memory would otherwise show as the OOM killer, or as SIGBUS."""
    # What a surviving file holds is either used again or freed first, so it is not needed twice.
    needed = capacity + LEAST_INDEX_BYTES - (file.allocated if file else 0)
    for_pool = 0
    if needed > 0:
        if file and file.path:
            _check_file_system(file, needed)
        if not file or file.kind != "hugetlbfs":
            for_pool = needed + _HEADROOM + capacity // _PAGE_TABLE_SHARE
    _check_memory(capacity, for_pool, disk_index, placement)
    if capacity > MAX_CAPACITY:
        raise InvalidRequest(f"a pool holds at most {format_size(MAX_CAPACITY)}; lower pool_size")


def report_limits(capacity: int, file: PoolFile | None) -> None:
    if shortfall := limits.memlock_shortfall(capacity):
        log.log(logging.WARNING if limits.has_pinning_device() else logging.INFO, "%s", shortfall)
    if file and not file.in_memory:
        log.warning("%s is not on tmpfs or hugetlbfs, so puts wait for a disk", file.name)


def _check_memory(capacity: int, for_pool: int, disk_index: int, placement: Placement) -> None:
    _, available, limiter, cure = limits.memory()
    if placement.bound and 0 < placement.available() < available:
        available, limiter = placement.available(), f"the binding to NUMA nodes {placement.nodes}"
        cure = "bind to more nodes"
    if (needed := for_pool + disk_index) > available:
        disk = f", with {format_size(disk_index)} for the disk's index," if disk_index else ""
        raise Unavailable(
            f"a pool of {format_size(capacity)}{disk} needs {format_size(needed)} more of memory, "
            f"and {limiter} leaves {format_size(available)}; lower pool_size (--pool-size), "
            f"or {cure}"
        )


def _check_file_system(file: PoolFile, needed: int) -> None:
    space = os.fstatvfs(file.fd)
    free = space.f_bavail * space.f_frsize if space.f_blocks else needed
    if needed > free:
        raise Unavailable(
            f"{file.name} needs {format_size(needed)} more, and its file system has "
            f"{format_size(free)} of space; {_cure(file)}"
        )


def _cure(file: PoolFile | None) -> str:
    if file and file.kind == "hugetlbfs":
        other = "reserve more huge pages (vm.nr_hugepages, or the pod's hugepages limit)"
    elif file and file.path:
        other = "enlarge the file system (mount -o remount,size=...)"
    else:
        other = "free some memory, and check `ulimit -v`"
    return f"lower pool_size (--pool-size), or {other}"


def open_store(capacity: int, file: PoolFile | None, placement: Placement) -> Store:
    try:
        store, progress = _recovered(capacity, file, placement.zone_nodes()), _Progress(capacity)
        for zone in range(store.pool.zones):
            with placement.allocating(store.pool, zone):
                store.pool.fault_in(zone, progress, fresh=not (file and file.survives))
    except (OSError, MemoryError) as error:
        if file:
            file.abandon()
        raise Unavailable(
            f"there is no memory for a pool of {format_size(capacity)} ({error}); {_cure(file)}"
        ) from None
    if file:
        file.upgrade()
        file.keep()
    return store


def _recovered(capacity: int, file: PoolFile | None, nodes: list[int]) -> Store:
    if not file:
        return Store(Pool(capacity, nodes=nodes))
    damage = None
    if file.survives:
        systemd.progress("recovering the index")
        try:
            store = Store(Pool(capacity, file.fd, file.parts, nodes))
        except ValueError as error:
            damage = f"is damaged ({error})"
        else:
            blocks = sum(count for count, _ in store.stored().values())
            log.info("recovered %d blocks from %s", blocks, file.name)
            return store
    file.reset(damage)
    return Store(Pool(capacity, file.fd, file.parts, nodes))


class _Progress:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._logged = time.monotonic()

    def __call__(self, done: int) -> None:
        text = f"faulting in {format_size(self._capacity)}: {100 * done // self._capacity}%"
        systemd.progress(text)
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("%s", text)
