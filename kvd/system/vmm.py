"""Device memory that is mapped by CUDA's virtual memory management, and shared as descriptors.

Every call here needs the device's context to be current.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from kvd.system import libcuda
from kvd.system.libcuda import call, fetch


def granularity(device: int) -> int:
    """Sizes and addresses are multiples of this."""
    return fetch("cuMemGetAllocationGranularity", _properties(device), libcuda.GRANULARITY_MINIMUM)


def is_mapped(address: int) -> bool:
    """False for memory from cudaMalloc."""
    try:
        handle = fetch("cuMemRetainAllocationHandle", address)
    except libcuda.CudaError:
        return False
    call("cuMemRelease", handle)
    return True


def export(address: int) -> int:
    """A descriptor of the allocation around an address. While it is open, the memory stays."""
    handle, fd = fetch("cuMemRetainAllocationHandle", address), ctypes.c_int(-1)
    try:
        call("cuMemExportToShareableHandle", ctypes.byref(fd), handle, libcuda.HANDLE_TYPE_FD, 0)
    finally:
        call("cuMemRelease", handle)
    os.set_inheritable(fd.value, False)
    return fd.value


def create(device: int, size: int, undo: ExitStack) -> int:
    """The address of new memory that can be exported. `undo` frees it."""
    return _map(device, [(partial(fetch, "cuMemCreate", size, _properties(device), 0), size)], undo)


def map_exported(device: int, allocations: Sequence[tuple[int, int]], undo: ExitStack) -> int:
    """The address at which pairs of descriptor and size now lie end to end. `undo` lets them go.

    The driver refuses a size that is larger than the allocation. The descriptors may be closed.
    """
    imported = partial(fetch, "cuMemImportFromShareableHandle")
    parts = [(partial(imported, fd, libcuda.HANDLE_TYPE_FD), size) for fd, size in allocations]
    return _map(device, parts, undo)


def _map(device: int, parts: Sequence[tuple[Callable[[], int], int]], undo: ExitStack) -> int:
    """Each part is a call that gives a handle, and a size."""
    total = sum(size for _, size in parts)
    start = address = fetch("cuMemAddressReserve", total, granularity(device), 0, 0)
    undo.callback(call, "cuMemAddressFree", start, total)
    for new_handle, size in parts:
        handle = new_handle()
        undo.callback(call, "cuMemRelease", handle)
        call("cuMemMap", address, size, 0, handle, 0)
        undo.callback(call, "cuMemUnmap", address, size)
        address += size
    access = libcuda.Access(_location(device), libcuda.ACCESS_READ_WRITE)
    call("cuMemSetAccess", start, total, access, 1)
    return start


def _location(device: int) -> libcuda.Location:
    return libcuda.Location(libcuda.LOCATION_DEVICE, device)


def _properties(device: int) -> libcuda.AllocationProperties:
    return libcuda.AllocationProperties(
        libcuda.ALLOCATION_PINNED, libcuda.HANDLE_TYPE_FD, _location(device)
    )
