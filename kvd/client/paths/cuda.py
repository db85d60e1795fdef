"""The path on which the daemon copies to and from a worker's CUDA tensors."""

import ctypes
import logging
import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress

import torch

from kvd.client.attachment import Attachment
from kvd.client.paths import exports, headroom
from kvd.client.paths.device import Device
from kvd.client.paths.direct import Choice
from kvd.client.paths.ordered import Ordered
from kvd.client.paths.staged import StagedPath
from kvd.client.tensors import Pages
from kvd.client.transfer import Transfer
from kvd.errors import InvalidRequest, Unavailable
from kvd.protocol.connection import Connection
from kvd.system import libcuda, vmm

log = logging.getLogger("kvd")

_PROBE_BYTES = 2048
# A dead daemon has at most two batches each way left on the device, a few milliseconds of work.
_GRACE_SECONDS = 0.25


def fall_back(connection: Connection, pages: Pages, device: Device, reason: str) -> StagedPath:
    # If the request itself is at fault, this raises the same again.
    path = StagedPath(connection, pages, device, reason, fallback=True)
    log.warning("CUDA IPC failed, so the slower staged path serves: %s", reason)
    return path


class CudaPath:
    """Raises InvalidRequest if CUDA IPC is not to be had. If a later daemon refuses, it stages."""

    def __init__(
        self, connection: Connection, pages: Pages, device: Device, cuda_vmm: bool
    ) -> None:
        self._connection, self._pages, self._device = connection, pages, device
        self._staged: StagedPath | None = None
        self._spare, self._is_abandoned = headroom.ENGINE_BYTES, False
        with self._driver():
            self._is_vmm = cuda_vmm and vmm.is_mapped(pages.tensors[0].data_ptr())
        if self._is_vmm:
            self.choice = Choice("cuda-vmm", "cuda_vmm is set, and the tensors are VMM allocations")
        elif cuda_vmm:
            self.choice = Choice("cuda-ipc", "the tensors are not VMM allocations")
        else:
            self.choice = Choice("cuda-ipc", "cuda_vmm is not set")
        # Kept, because every later daemon proves the path on it again.
        self._scratch, self._undo = 0, ExitStack()
        try:
            self._attachment = Attachment(connection, self._offer, _GRACE_SECONDS, self._stage)
        except BaseException:
            self._free_scratch()
            raise
        # A get is not held up by a put that waits for the model's stream.
        self._ordered = {to_pool: Ordered(device, self._send) for to_pool in (True, False)}

    def submit(self, transfer: Transfer) -> "Future[None]":
        self._connection.check_usable()
        return (self._staged or self._ordered[transfer.to_pool]).submit(transfer)

    def close(self) -> None:
        for ordered in self._ordered.values():
            ordered.close()
        self._attachment.close()
        if self._staged:
            self._staged.close()
        self._free_scratch()

    def abandon(self) -> bool:
        self._is_abandoned = True
        is_safe = self._attachment.abandon()
        return self._staged.abandon() if self._staged else is_safe

    def _send(self, transfer: Transfer) -> "Future[None]":
        staged = self._staged  # read first: `abandon` misses one that is made after it
        if self._is_abandoned:
            raise Unavailable("the cache was abandoned; attach again")
        return staged.submit(transfer) if staged else self._attachment.submit(transfer)

    @contextmanager
    def _offer(self, connection: Connection) -> Iterator[exports.Export]:
        """Exports anew for each daemon: a descriptor that was kept would keep the memory too."""
        content = os.urandom(_PROBE_BYTES)
        with ExitStack() as descriptors, self._driver() as number:
            needs = headroom.daemon_needs(connection, self._device)
            if self._is_vmm and not needs:
                raise InvalidRequest("the daemon is too old to take VMM allocations; upgrade it")
            headroom.check_room(self._device, needs, self._spare)
            self._scratch = self._scratch or self._new_scratch(number)
            arguments = self._pages, self._scratch, self._device.uuid()
            if self._is_vmm:
                export = exports.by_descriptors(*arguments, descriptors)
            else:
                export = exports.by_handles(*arguments)
            export.request.probe.content = content
            if budget := headroom.budgets.get(self._device.uuid()):
                export.request.device_budget = budget
            seen = ctypes.create_string_buffer(content, 2 * _PROBE_BYTES)
            _copy("cuMemcpyHtoDAsync_v2", self._scratch, seen)
            yield export
            _copy("cuMemcpyDtoHAsync_v2", seen, self._scratch)
            if seen.raw != 2 * content:
                raise InvalidRequest("the worker read other bytes than the daemon wrote")
        self._spare = 0  # the next daemon takes the place that this one leaves

    def _new_scratch(self, number: int) -> int:
        if self._is_vmm:
            return vmm.create(number, vmm.granularity(number), self._undo)
        try:
            self._tensor = self._device.empty([2 * _PROBE_BYTES], torch.uint8)
        except Unavailable as error:
            raise InvalidRequest(str(error)) from None
        return self._tensor.data_ptr()

    def _free_scratch(self) -> None:
        # It fails only with the context, which takes the memory along.
        with suppress(libcuda.CudaError), self._device.driver():
            self._undo.close()

    def _stage(self, reason: str) -> None:
        self._staged = fall_back(self._connection, self._pages, self._device, reason)
        self.choice.name, self.choice.reason = self._staged.choice.name, reason

    @contextmanager
    def _driver(self) -> Iterator[int]:
        try:
            with self._device.driver() as number:
                yield number
        except libcuda.CudaError as error:
            raise InvalidRequest(f"in the worker, {error}; check the GPU") from None


def _copy(name: str, target: object, source: object) -> None:
    """Copy all of the scratch, on a stream that waits for no other."""
    stream = libcuda.fetch("cuStreamCreate", libcuda.STREAM_NON_BLOCKING)
    try:
        libcuda.call(name, target, source, 2 * _PROBE_BYTES, stream)
        libcuda.call("cuStreamSynchronize", stream)
    finally:
        libcuda.call("cuStreamDestroy_v2", stream)
