import ctypes
import mmap

import numpy as np
import pytest

from kvd.system import prefault
from kvd.system.mapping import MADV_POPULATE_WRITE, advise


def test_rows_ahead_get_memory_and_keep_their_bytes():
    pages = 4096  # of 64 rows
    table = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    if not advise(table.ctypes.data, 1, MADV_POPULATE_WRITE):
        pytest.skip("it needs Linux 5.14")
    table[0] = 7
    prefault.Prefault(64 * pages, [table]).reach(0)
    prefault._thread.submit(int).result()
    resident = np.zeros(pages, np.uint8)
    arguments = table.ctypes.data, table.nbytes, resident.ctypes.data
    assert not ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments))
    assert (resident[:256] & 1).all() and not (resident[2048:] & 1).any()
    assert table[0] == 7 and not table[1:].any()
