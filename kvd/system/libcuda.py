"""The few calls of the CUDA driver that kvd makes, in workers and in the daemon.

The driver's own library comes with every NVIDIA GPU, so this needs no toolkit and no torch.
Names are the library's symbols, versions included. Calls run without the GIL.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from kvd.errors import Unavailable

# By their names in cuda.h, against which a test checks them and the signatures.
CONSTANTS = {
    "CUDA_ERROR_INVALID_VALUE": (INVALID_VALUE := 1),
    "CUDA_ERROR_NO_DEVICE": (NO_DEVICE := 100),
    "CUDA_ERROR_NOT_SUPPORTED": (NOT_SUPPORTED := 801),
    "CU_COMPUTEMODE_DEFAULT": (COMPUTE_MODE_DEFAULT := 0),
    "CU_DEVICE_ATTRIBUTE_COMPUTE_MODE": (COMPUTE_MODE := 20),
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": (CAPABILITY_MAJOR := 75),
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": (CAPABILITY_MINOR := 76),
    "CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": (TAKES_HOST_POINTERS := 91),
    "CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID": (HOST_NUMA_ID := 134),
    "CU_EVENT_BLOCKING_SYNC": (EVENT_BLOCKING_SYNC := 1),
    "CU_EVENT_DISABLE_TIMING": (EVENT_DISABLE_TIMING := 2),
    "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS": (IPC_LAZY_PEER_ACCESS := 1),
    "CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE": (PREFER_OVERLAP_WITH_COMPUTE := 1),
    "CU_MEMCPY_SRC_ACCESS_ORDER_STREAM": (ACCESS_IN_STREAM_ORDER := 1),
    "CU_MEMHOSTREGISTER_PORTABLE": (REGISTER_PORTABLE := 1),
    "CU_MEM_ACCESS_FLAGS_PROT_READWRITE": (ACCESS_READ_WRITE := 3),
    "CU_MEM_ALLOCATION_TYPE_PINNED": (ALLOCATION_PINNED := 1),
    "CU_MEM_ALLOC_GRANULARITY_MINIMUM": (GRANULARITY_MINIMUM := 0),
    "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR": (HANDLE_TYPE_FD := 1),
    "CU_MEM_LOCATION_TYPE_DEVICE": (LOCATION_DEVICE := 1),
    "CU_STREAM_NON_BLOCKING": (STREAM_NON_BLOCKING := 1),
}


class Uuid(ctypes.Structure):
    _fields_ = (("bytes", c_ubyte * 16),)


class IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


class CopyAttributes(ctypes.Structure):
    _fields_ = (
        ("srcAccessOrder", c_int),
        ("srcLocHint", c_int * 2),
        ("dstLocHint", c_int * 2),
        ("flags", c_uint),
    )


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class Access(ctypes.Structure):
    _fields_ = (("location", Location), ("flags", c_int))


class AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", c_ubyte * 8),
    )


_HANDLE = c_void_p  # a context, stream, event, module or function
_ADDRESS = c_uint64
_ALLOCATION = c_uint64  # the handle of physical memory
_BATCH = (*[c_void_p] * 3, c_size_t, POINTER(CopyAttributes), POINTER(c_size_t), c_size_t)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetUuid_v2": (POINTER(Uuid), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(_HANDLE), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (_HANDLE,),
    "cuCtxPopCurrent_v2": (POINTER(_HANDLE),),
    "cuMemAlloc_v2": (POINTER(_ADDRESS), c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemGetAddressRange_v2": (POINTER(_ADDRESS), POINTER(c_size_t), _ADDRESS),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuIpcGetMemHandle": (POINTER(IpcHandle), _ADDRESS),
    "cuIpcOpenMemHandle_v2": (POINTER(_ADDRESS), IpcHandle, c_uint),
    "cuIpcCloseMemHandle": (_ADDRESS,),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), POINTER(AllocationProperties), c_int),
    "cuMemCreate": (POINTER(_ALLOCATION), c_size_t, POINTER(AllocationProperties), c_uint64),
    "cuMemRetainAllocationHandle": (POINTER(_ALLOCATION), c_void_p),
    "cuMemExportToShareableHandle": (c_void_p, _ALLOCATION, c_int, c_uint64),
    "cuMemImportFromShareableHandle": (POINTER(_ALLOCATION), c_void_p, c_int),
    "cuMemRelease": (_ALLOCATION,),
    "cuMemAddressReserve": (POINTER(_ADDRESS), c_size_t, c_size_t, _ADDRESS, c_uint64),
    "cuMemAddressFree": (_ADDRESS, c_size_t),
    "cuMemMap": (_ADDRESS, c_size_t, c_size_t, _ALLOCATION, c_uint64),
    "cuMemUnmap": (_ADDRESS, c_size_t),
    "cuMemSetAccess": (_ADDRESS, c_size_t, POINTER(Access), c_size_t),
    "cuStreamCreate": (POINTER(_HANDLE), c_uint),
    "cuStreamDestroy_v2": (_HANDLE,),
    "cuStreamWaitEvent": (_HANDLE, _HANDLE, c_uint),
    "cuStreamSynchronize": (_HANDLE,),
    "cuEventCreate": (POINTER(_HANDLE), c_uint),
    "cuEventRecord": (_HANDLE, _HANDLE),
    "cuEventSynchronize": (_HANDLE,),
    "cuMemcpyAsync": (_ADDRESS, _ADDRESS, c_size_t, _HANDLE),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, c_void_p, c_size_t, _HANDLE),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _ADDRESS, c_size_t, _HANDLE),
    "cuMemcpyBatchAsync": (*_BATCH, POINTER(c_size_t), _HANDLE),  # CUDA 12.8
    "cuMemcpyBatchAsync_v2": (*_BATCH, _HANDLE),  # CUDA 13.0
    "cuModuleLoadData": (POINTER(_HANDLE), c_void_p),
    "cuModuleGetFunction": (POINTER(_HANDLE), _HANDLE, c_char_p),
    "cuLaunchKernel": (_HANDLE, *[c_uint] * 7, _HANDLE, POINTER(c_void_p), POINTER(c_void_p)),
}


class CudaError(Unavailable):
    """`code` is the driver's, or None if there is no driver or it lacks the call."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise CudaError(f"the NVIDIA driver cannot be loaded ({error})") from None


@cache
def _function(name: str) -> Any:
    if function := getattr(_library(), name, None):
        function.argtypes = SIGNATURES[name]
    return function


def has(name: str) -> bool:
    return _function(name) is not None


def call(name: str, *arguments: Any) -> None:
    if not has(name):
        raise CudaError(f"the NVIDIA driver is too old to have {name}")
    if code := _function(name)(*arguments):
        text = c_char_p()
        _function("cuGetErrorName")(code, text)
        raise CudaError(f"{name} failed with {(text.value or b'%d' % code).decode()}", code)


def fetch(name: str, *arguments: Any) -> Any:
    """Make a call that gives its result through its first argument."""
    result = SIGNATURES[name][0]._type_()
    call(name, result, *arguments)
    return bytes(result) if isinstance(result, ctypes.Structure) else result.value


def devices() -> list[int]:
    """In the order of their ordinals. This makes no context."""
    call("cuInit", 0)
    return [fetch("cuDeviceGet", ordinal) for ordinal in range(fetch("cuDeviceGetCount"))]


def uuid_of(device: int) -> bytes:
    """The same in every process and container. Under MIG it is the instance's."""
    return fetch("cuDeviceGetUuid_v2", device)


def allocation_of(address: int) -> tuple[int, int]:
    """The start and the size of the device allocation around an address."""
    start, size = _ADDRESS(), c_size_t()
    call("cuMemGetAddressRange_v2", start, size, address)
    return start.value, size.value


def free_bytes() -> int:
    """On the current context's device, after what every process has taken."""
    return fetch("cuMemGetInfo_v2", c_size_t())


class Context:
    """A hold on a device's primary context, which is torch's too. The last release destroys it."""

    def __init__(self, device: int) -> None:
        self.device = device
        self._handle = fetch("cuDevicePrimaryCtxRetain", device)

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", self._handle)
        try:
            yield
        finally:
            fetch("cuCtxPopCurrent_v2")

    def close(self) -> None:
        call("cuDevicePrimaryCtxRelease_v2", self.device)
