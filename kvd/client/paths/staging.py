"""The shared area through which pages pass when the daemon cannot map them."""

import sys
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch

from kvd.client.shared import Segment, segment_of, shared_zeros
from kvd.client.tensors import Pages
from kvd.client.transfer import Transfer
from kvd.v1 import kvd_pb2 as pb

# One on its way to or from the worker's pages, one with the daemon, and one being started.
TRAYS = 3
_TRAY_BYTES = 16 << 20
# Pages are moved as integers: not every device can index fp8, and NaNs must keep their bits.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Wait = Callable[[], object]


class Staging:
    """Trays of `keys` keys each. `gather` and `scatter` return a call that waits for their end."""

    def __init__(self, pages: Pages, largest_tray: int = sys.maxsize) -> None:
        self._worker = pages
        layout = pages.layout
        key_bytes = pages.space.bytes_of(layout.region)
        most = max(layout.page_count // layout.pages_per_key, 1)
        self.keys = min(max(min(_TRAY_BYTES, largest_tray) // key_bytes, 1), most)
        self._letters = "B" + pages.letters.replace("B", "").replace("L", "")
        integer = _INTEGERS[pages.space.item_size]
        self._tensors = [tensor.view(integer) for tensor in _by_layer(pages, self._letters)]
        count, room = len(self._tensors), self.keys * layout.pages_per_key
        # A tray is one run of memory, [tensor, page, ...], which a device copies at one go.
        shape = (TRAYS, count, room, *self._tensors[0].shape[1:])
        self._area = shared_zeros(shape, dtype=integer)
        self.segment = cast(Segment, segment_of(self._area))
        self._tray_pages = count * room
        self._per_layer = len(pages.entries[0])

    def attach_request(self) -> pb.AttachRequest:
        """The tensors that the daemon sees. They overlap, but not in any of `page_numbers`."""
        worker, (_, count, room, *_), size = self._worker, self._area.shape, self._per_layer
        flat = self._area.view(worker.tensors[0].dtype).flatten(0, 2)
        staged = [flat[n * room :][: (TRAYS - 1) * self._tray_pages + room] for n in range(count)]
        entries = [staged[start : start + size] for start in range(0, count, size)]
        pages = Pages(worker.model, worker.group, worker.shard, self._letters, entries)
        request = pages.attach_request(lambda tensor: (0, tensor.data_ptr() - self.segment.address))
        request.memories.add(memfd=0)
        request.staged = True
        return request

    def page_numbers(self, tray: int, count: int) -> np.ndarray:
        return np.arange(count) + tray * self._tray_pages

    def gather(self, transfer: Transfer, tray: int) -> Wait:
        """Copy a transfer's pages into a tray. The daemon leaves out what lies past a tail."""
        self._gather(transfer, torch.from_numpy(transfer.pages), self._area[tray])
        return lambda: None

    def scatter(self, transfer: Transfer, tray: int) -> Wait:
        """Copy a tray into a transfer's pages, leaving what lies past a tail as it is."""
        self._scatter(transfer, torch.from_numpy(transfer.pages), self._area[tray])
        return lambda: None

    def drain(self) -> None:
        """Wait for all that has been started."""

    def close(self) -> None:
        pass

    def _gather(self, transfer: Transfer, index: torch.Tensor, tray: torch.Tensor) -> None:
        targets = tray[:, : len(index)].unbind()
        for number in self._selected(transfer):
            torch.index_select(self._tensors[number], 0, index, out=targets[number])

    def _scatter(self, transfer: Transfer, index: torch.Tensor, tray: torch.Tensor) -> None:
        last_tokens = self._tokens_in_last_page(transfer)
        whole = len(index) - bool(last_tokens)
        index, sources = index[:whole], tray[:, :whole].unbind()
        for number in self._selected(transfer):
            worker = self._tensors[number]
            worker.index_copy_(0, index, sources[number])
            if last_tokens:
                axis = self._letters.index("N") - 1
                source = tray[number, whole].narrow(axis, 0, last_tokens)
                worker[int(transfer.pages[-1])].narrow(axis, 0, last_tokens).copy_(source)

    def _selected(self, transfer: Transfer) -> Sequence[int]:
        """The positions of the transfer's tensors."""
        if transfer.layers is None:
            return range(len(self._tensors))
        layers, size = self._worker.layers, self._per_layer
        return [
            layers.index(layer) * size + half for layer in transfer.layers for half in range(size)
        ]

    def _tokens_in_last_page(self, transfer: Transfer) -> int:
        """0 if it is full, or moves whole."""
        layout = self._worker.layout
        if transfer.tail is None or layout.want.packing:
            return 0
        return layout.region.first_tokens(transfer.tail).tokens.bit_count() % layout.page_tokens


def _by_layer(pages: Pages, letters: str) -> list[torch.Tensor]:
    """Each layer's tensor, or its K and then its V, with its axes in the order of `letters`."""
    if "L" not in pages.letters:
        order = [pages.letters.index(letter) for letter in letters]
        return [tensor.permute(order) for tensor in pages.tensors]
    order = [pages.letters.index(letter) for letter in "L" + letters]
    halves = [tensor.permute(order).unbind() for tensor in pages.tensors]
    return [tensor for layer in zip(*halves, strict=True) for tensor in layer]
