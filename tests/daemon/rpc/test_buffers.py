"""A large message's memory is freed by a thread, and only after its last view."""

import queue
import threading

import numpy as np

from kvd.daemon.rpc import buffers


def test_a_large_buffer_is_freed_elsewhere_after_its_last_view(monkeypatch):
    def note(address, size, advice):
        advise(address, size, advice)
        if size in (1, 2):  # the ends of these two
            freed.put((size, threading.current_thread().name))

    first, second = (buffers.new_buffer((20 << 20) + more) for more in (1, 2))
    freed, advise = queue.SimpleQueue(), buffers.advise
    monkeypatch.setattr(buffers, "advise", note)
    first[-1] = second[-1] = 7
    view = np.frombuffer(first[5:].toreadonly(), np.uint8)[-9:]
    del first, second
    assert freed.get(timeout=60) == (2, "freeing")
    assert view[-1] == 7
    del view
    assert freed.get(timeout=60) == (1, "freeing")
