"""Memory for messages. To free a large one on small pages takes 20 ms, so a thread does that."""

import mmap
import threading
import weakref
from functools import cache
from queue import SimpleQueue

import numpy as np

from kvd.system.mapping import advise

_LARGE = 16 << 20
_STEP = 2 << 20  # the process can map no memory during one
# It takes no lock, so the garbage collector may put to it wherever that runs.
_unused: SimpleQueue[tuple[mmap.mmap, int]] = SimpleQueue()


def new_buffer(size: int, zeros: bool = False) -> memoryview:
    """Memory that lasts as long as any view of it."""
    if size < _LARGE:
        return (np.zeros if zeros else np.empty)(size, np.uint8).data
    _start_freeing()
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    array = np.frombuffer(mapping, np.uint8)
    advise(array.ctypes.data, size, mmap.MADV_HUGEPAGE)
    weakref.finalize(array, _unused.put, (mapping, array.ctypes.data))
    return array.data


@cache
def _start_freeing() -> None:
    def free() -> None:
        while True:
            _empty(*_unused.get())

    threading.Thread(target=free, name="freeing", daemon=True).start()


def _empty(mapping: mmap.mmap, address: int) -> None:
    for start in range(0, len(mapping), _STEP):
        advise(address + start, min(_STEP, len(mapping) - start), mmap.MADV_DONTNEED)
