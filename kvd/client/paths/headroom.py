"""Keeps the daemon from taking device memory that the engine needs.

The worker does the checking, because the daemon could ask the driver only by making a context.
"""

from contextlib import ExitStack, closing, suppress

import grpc

from kvd.client.paths.device import Device
from kvd.errors import InvalidRequest, Unavailable
from kvd.protocol.connection import Connection
from kvd.system import libcuda
from kvd.v1 import kvd_pb2 as pb

# What vLLM keeps for NCCL's buffers and for kernels that are loaded late.
ENGINE_BYTES = 512 << 20
_USUAL_NEED = 1 << 30
_PATIENCE_SECONDS = 30.0

# By GPU: all that the daemon may have there, once this process has sized its cache around it.
budgets: dict[bytes, int] = {}


def daemon_needs(
    connection: Connection, device: Device, timeout: float | None = None
) -> pb.GpuNeedsReply | None:
    """None if the daemon is too old to say. InvalidRequest if it cannot use the GPU."""
    try:
        return connection.stub.GpuNeeds(pb.GpuNeedsRequest(device=device.uuid()), timeout=timeout)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return None
        raise connection.translate(error) from None


def check_room(device: Device, needs: pb.GpuNeedsReply | None, spare: int) -> None:
    """Raise InvalidRequest unless `spare` bytes would stay free once the daemon has its share."""
    if needed := needs.device_bytes if needs else _USUAL_NEED - spare:
        if needed > (budget := budgets.get(device.uuid(), needed)):
            raise InvalidRequest(
                f"the daemon needs {needed >> 20} MiB of the GPU, and the engine has left it "
                f"{budget >> 20} MiB; restart the engine while the daemon runs"
            )
        with device.driver():
            free = libcuda.free_bytes()
        if free < needed + spare:
            raise InvalidRequest(
                f"the GPU has {free >> 20} MiB free, too little for the daemon's context and "
                f"buffers beside the engine; leave {(needed + spare) >> 20} MiB free"
            )


def hold_room(socket: str | None, device: Device, undo: ExitStack) -> int:
    """Take as much device memory as the daemon will, until `undo` frees it. Gives the bytes.

    An engine that sizes its cache meanwhile leaves room, even for a daemon that starts later.
    """
    size, needs = _USUAL_NEED, None
    try:
        with suppress(Unavailable), closing(Connection(socket, _PATIENCE_SECONDS)) as connection:
            needs = daemon_needs(connection, device, _PATIENCE_SECONDS)
            size = needs.device_bytes + needs.pinning_bytes if needs else 0
    except InvalidRequest:  # the cache will be staged
        return 0
    budgets.pop(device.uuid(), None)
    if size and (not needs or needs.device_bytes):  # else it has a share of unknown size already
        budgets[device.uuid()] = size
    if size:
        with device.driver():
            undo.callback(_free, device, libcuda.fetch("cuMemAlloc_v2", size))
    return size


def _free(device: Device, address: int) -> None:
    with device.driver():
        libcuda.call("cuMemFree_v2", address)
