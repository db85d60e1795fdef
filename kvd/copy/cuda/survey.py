"""Describes this machine's GPUs, without making a context on any."""

import ctypes
import uuid

from kvd.copy.cuda.cubin import triton_version
from kvd.errors import Unavailable
from kvd.system import libcuda


def name_of(device_uuid: bytes) -> str:
    """As nvidia-smi prints it."""
    return f"GPU-{uuid.UUID(bytes=device_uuid)}"


def describe_gpus() -> list[str]:
    """Lines for an operator; none without a driver or a GPU. Unavailable if the driver fails."""
    try:
        devices = libcuda.devices()
    except libcuda.CudaError as error:
        if error.code in (None, libcuda.NO_DEVICE):
            return []
        raise Unavailable(
            f"{error}; check that nvidia-smi works, and that this user may open /dev/nvidia*"
        ) from None
    major, minor = divmod(libcuda.fetch("cuDriverGetVersion") // 10, 100)
    copies = "batched" if libcuda.has("cuMemcpyBatchAsync") else "not batched before CUDA 12.8"
    triton = triton_version()
    return [
        f"driver for CUDA {major}.{minor}; copies are {copies}",
        *(_describe(device) for device in devices),
        f"Triton {triton}" if triton else "no Triton, so short runs are slow; install triton",
    ]


def _describe(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    libcuda.call("cuDeviceGetName", name, len(name), device)
    line = f"{name.value.decode(errors='replace')}, {name_of(libcuda.uuid_of(device))}"
    mode = libcuda.fetch("cuDeviceGetAttribute", libcuda.COMPUTE_MODE, device)
    if mode != libcuda.COMPUTE_MODE_DEFAULT:
        line += "; its compute mode keeps the daemon out, so run `nvidia-smi -c DEFAULT`"
    return line
