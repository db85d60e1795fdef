"""Staging for an accelerator: it gathers pages itself, and copies a tray at one go."""

import logging
import math
from contextlib import suppress

import torch

from kvd.client.paths.device import Device
from kvd.client.paths.staging import TRAYS, Staging, Wait
from kvd.client.tensors import Pages
from kvd.client.transfer import Transfer
from kvd.errors import Unavailable
from kvd.system import libcuda

log = logging.getLogger("kvd")

_ENGINE_BYTES = 128 << 20  # of the device, which staging leaves free


class DeviceStaging(Staging):
    """Its calls only queue work, on the device's own stream, which the caller makes current."""

    def __init__(self, pages: Pages, device: Device) -> None:
        spare = device.room() - _ENGINE_BYTES
        if spare < (least := pages.space.bytes_of(pages.layout.region)):
            raise Unavailable(
                "the device is too full to stage even one block; "
                f"leave {math.ceil((least + _ENGINE_BYTES) / 2**20)} MiB free"
            )
        super().__init__(pages, spare)
        self._device = device
        area = self._area
        # One is enough, since the stream runs in order.
        self._buffer = device.empty(area.shape[1:], area.dtype)
        self._index = device.empty([area.shape[2]], torch.int64)
        self._host_indices = device.pinned([TRAYS, area.shape[2]], torch.int64)
        # torch pins only what it allocates. Without the driver's help, that takes one more copy.
        self._registered = device.is_nvidia and self._register()
        self._pinned = area if self._registered else device.pinned(area.shape, area.dtype)

    def gather(self, transfer: Transfer, tray: int) -> Wait:
        self._gather(transfer, self._upload(transfer, tray), self._buffer)
        self._copy(transfer, self._pinned[tray], self._buffer)
        mark = self._device.mark()

        def wait() -> None:
            mark.synchronize()
            if not self._registered:
                self._copy(transfer, self._area[tray], self._pinned[tray])

        return wait

    def scatter(self, transfer: Transfer, tray: int) -> Wait:
        if not self._registered:
            self._copy(transfer, self._pinned[tray], self._area[tray])
        self._copy(transfer, self._buffer, self._pinned[tray])
        self._scatter(transfer, self._upload(transfer, tray), self._buffer)
        return self._device.mark().synchronize

    def drain(self) -> None:
        self._device.mark().synchronize()

    def close(self) -> None:
        if self._registered:
            # It fails only with the context, which takes the registration along.
            with suppress(libcuda.CudaError), self._device.driver():
                libcuda.call("cuMemHostUnregister", self._area.data_ptr())

    def _register(self) -> bool:
        # Not through torch's cudart: a failure there would surface in the engine's next kernel.
        try:
            with self._device.driver():
                address, size = self._area.data_ptr(), self._area.nbytes
                libcuda.call("cuMemHostRegister_v2", address, size, libcuda.REGISTER_PORTABLE)
        except libcuda.CudaError as error:
            log.warning("the staging area cannot be pinned (%s), which costs one more copy", error)
            return False
        return True

    def _upload(self, transfer: Transfer, tray: int) -> torch.Tensor:
        """From pinned memory, or the copy would wait for the stream."""
        pinned = self._host_indices[tray, : len(transfer.pages)]
        pinned.numpy()[:] = transfer.pages
        index = self._index[: len(transfer.pages)]
        index.copy_(pinned, non_blocking=True)
        return index

    def _copy(self, transfer: Transfer, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy what the transfer uses of a tray, or all of it if that is little more."""
        selected, count = self._selected(transfer), len(transfer.pages)
        if 2 * len(selected) * count > self._tray_pages:
            target.copy_(source, non_blocking=True)
        else:
            for number in selected:
                target[number, :count].copy_(source[number, :count], non_blocking=True)
