"""The shared area through which pages pass when the daemon cannot map them."""

import numpy as np
import torch

from kvd.client.direct import Job
from kvd.client.shared import shared_empty
from kvd.client.tensors import Pages

_HALF_BYTES = 16 << 20
# Pages are moved as integers: not every device can index fp8, and NaNs must keep their bits.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Staging:
    """Two halves of `keys` keys each, so that one fills while the daemon empties the other."""

    def __init__(self, pages: Pages) -> None:
        self._worker = pages
        layout = pages.layout
        key_bytes = pages.space.bytes_of(layout.region)
        most = max(layout.page_count // layout.pages_per_key, 1)
        self.keys = min(max(_HALF_BYTES // key_bytes, 1), most)
        self._half_pages = self.keys * layout.pages_per_key
        # With the page outermost, a half is one run of memory in each tensor.
        self._letters = "B" + pages.letters.replace("B", "")
        order = [pages.letters.index(letter) for letter in self._letters]
        first = pages.tensors[0]
        shape = [2 * self._half_pages, *first.permute(order).shape[1:]]
        area = shared_empty((len(pages.entries), len(pages.entries[0]), *shape), dtype=first.dtype)
        integer = _INTEGERS[first.element_size()]
        area.view(integer).zero_()
        staged = [list(entry) for entry in area]
        self.pages = Pages(pages.model, pages.group, pages.shard, self._letters, staged)
        self._pairs = [
            [(t.view(integer).permute(order), s.view(integer)) for t, s in zip(a, b, strict=True)]
            for a, b in zip(pages.entries, staged, strict=True)
        ]

    def page_numbers(self, half: int, count: int) -> np.ndarray:
        return np.arange(count) + half * self._half_pages

    def gather(self, job: Job, half: int) -> None:
        """Copy a job's pages into a half. The daemon leaves out what lies past a tail."""
        index, start = self._index(job.pages), half * self._half_pages
        for worker, staged in self._selected(job):
            target = staged[start : start + len(index)]
            if worker.is_cpu:
                torch.index_select(worker, 0, index, out=target)
            else:
                target.copy_(worker.index_select(0, index))

    def scatter(self, job: Job, half: int) -> None:
        """Copy a half into a job's pages, leaving what lies past a tail as it is."""
        start, last_tokens = half * self._half_pages, self._tokens_in_last_page(job)
        whole = len(job.pages) - bool(last_tokens)
        index = self._index(job.pages[:whole])
        for worker, staged in self._selected(job):
            worker.index_copy_(0, index, staged[start : start + whole].to(worker.device))
            if last_tokens:
                axis = self._letters.index("N") - 1
                source = staged[start + whole].narrow(axis, 0, last_tokens)
                worker[int(job.pages[-1])].narrow(axis, 0, last_tokens).copy_(source)

    def _index(self, pages: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(pages).to(self._worker.tensors[0].device)

    def _selected(self, job: Job) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if job.layers is None:
            return [pair for entry in self._pairs for pair in entry]
        positions = [self._worker.layers.index(layer) for layer in job.layers]
        if "L" not in self._letters:
            return [pair for position in positions for pair in self._pairs[position]]
        axis = self._letters.index("L")
        return [
            (worker.narrow(axis, position, 1), staged.narrow(axis, position, 1))
            for position in positions
            for worker, staged in self._pairs[0]
        ]

    def _tokens_in_last_page(self, job: Job) -> int:
        """0 if it is full, or moves whole."""
        layout = self._worker.layout
        if job.tail is None or layout.want.packing:
            return 0
        return layout.region.first_tokens(job.tail).tokens.bit_count() % layout.page_tokens
