"""From the settings to a store that is ready: check for memory, recover, and fault the pool in."""

import logging
import os
import threading
import time
from collections.abc import Mapping
from functools import partial

from kvd.daemon.config.settings import Settings
from kvd.daemon.numa import Placement
from kvd.daemon.pool_file import PoolFile
from kvd.errors import InvalidRequest, Unavailable
from kvd.peer.access import Access
from kvd.peer.directory.settings import endpoint_of
from kvd.peer.nixl import libfabric
from kvd.store import LEAST_INDEX_BYTES, MAX_CAPACITY, Pool, Store, shrink
from kvd.system import limits, systemd
from kvd.system.units import format_size

log = logging.getLogger(__name__)

_HEADROOM = 64 << 20  # what the daemon still needs for itself once it has loaded its code
_PAGE_TABLE_SHARE = 512
_LOG_SECONDS = 5.0


def check_peers(settings: Settings) -> None:
    """Refuse now what the cluster would refuse after the pool has been faulted in."""
    Access(settings)
    if settings.peer_transport == "LIBFABRIC":
        libfabric.check()
    if settings.directory:
        endpoint_of(settings)


def check_room(
    capacity: int,
    file: PoolFile | None,
    placement: Placement,
    disk_index: int,
    held: int = 0,
    pid: int = 0,
) -> None:
    """Too little memory would otherwise show as the OOM killer, or as SIGBUS.

    To judge a restart, give the running daemon's `pid`, and as `held` a pool that is no `file`.
    """
    # What a surviving file holds is either used again or freed first, so it is not needed twice.
    needed = capacity + LEAST_INDEX_BYTES - held - (file.allocated if file else 0)
    if file and (moving := file.moving_bytes):
        needed = max(needed + moving, moving)
    for_pool = 0
    if needed > 0:
        if file and file.path:
            _check_file_system(file, needed)
        if not file or file.kind != "hugetlbfs":
            for_pool = needed + _HEADROOM + capacity // _PAGE_TABLE_SHARE
    _check_memory(capacity, for_pool, disk_index, placement, pid)
    if capacity > MAX_CAPACITY:
        raise InvalidRequest(f"a pool holds at most {format_size(MAX_CAPACITY)}; lower pool_size")


def report_limits(capacity: int, file: PoolFile | None) -> None:
    if shortfall := limits.memlock_shortfall(capacity):
        log.log(logging.WARNING if limits.has_pinning_device() else logging.INFO, "%s", shortfall)
    if file and not file.in_memory:
        log.warning("%s is not on tmpfs or hugetlbfs, so puts wait for a disk", file.name)


def _check_memory(
    capacity: int, for_pool: int, disk_index: int, placement: Placement, pid: int
) -> None:
    _, available, limiter, cure = limits.memory(pid=pid)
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


def open_store(
    capacity: int,
    file: PoolFile | None,
    placement: Placement,
    shares: Mapping[str, int] | None = None,
) -> Store:
    """The store, with what survives. In a smaller pool, tenants keep the bytes of `shares`."""
    try:
        store = _recovered(capacity, file, placement.zone_nodes(), shares or {})
        _give_memory(store.pool, file, placement)
    except (OSError, MemoryError) as error:
        if file:
            file.abandon()
        raise Unavailable(
            f"there is no memory for a pool of {format_size(capacity)} ({error}); {_cure(file)}"
        ) from None
    if file:
        file.keep()
    return store


def _recovered(
    capacity: int, file: PoolFile | None, nodes: list[int], shares: Mapping[str, int]
) -> Store:
    if not file:
        return Store(Pool(capacity, nodes=nodes))
    damage = None
    if file.survives:
        systemd.progress("recovering the index")
        file.upgrade()
        file.trim()
        try:
            if file.parts.capacity != capacity:
                _resize(capacity, file, shares)
            store = Store(Pool(capacity, file.fd, file.parts, nodes))
        except ValueError as error:
            damage = f"is damaged ({error})"
        else:
            blocks = sum(count for count, _ in store.stored().values())
            log.info("recovered %d blocks from %s", blocks, file.name)
            return store
    file.reset(damage)
    return Store(Pool(capacity, file.fd, file.parts, nodes))


def _resize(capacity: int, file: PoolFile, shares: Mapping[str, int]) -> None:
    old = file.parts.capacity
    log.info("resizing %s from %s to %s", file.name, format_size(old), format_size(capacity))
    if capacity < old:
        dropped = shrink(Pool(old, file.fd, file.parts), capacity, shares, _Progress("moving"))
        log.info("%d blocks do not fit, and were dropped", dropped)
    file.resize()
    file.trim()


def _give_memory(pool: Pool, file: PoolFile | None, placement: Placement) -> None:
    """Fault the slots in. Those that an earlier start has placed are mapped while kvd serves."""
    if file and file.is_placed:
        with placement.allocating(pool, 0):  # for the index's rows to come
            threading.Thread(target=pool.map_in, name="mapping", daemon=True).start()
        return
    fresh = not (file and file.survives and file.allocated >= pool.capacity)
    progress = partial(_Progress("faulting in"), total=pool.capacity)
    for zone in range(pool.zones):
        with placement.allocating(pool, zone):
            pool.fault_in(zone, progress, fresh=fresh)
        if file and file.survives:
            placement.gather(pool, zone)
    pool.mark_placed()


class _Progress:
    def __init__(self, doing: str) -> None:
        self._doing = doing
        self._logged = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        text = f"{self._doing} {format_size(total)}: {100 * done // max(total, 1)}%"
        systemd.progress(text)
        if time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            log.info("%s", text)
