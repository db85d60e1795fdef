"""Threads for puts that end within a millisecond or so, such as those of one layer.

The mover's threads take the GIL for each chunk, which costs such a put a third of its time. These
never leave compiled code: they share out the steps by a counter, and the last one rings the loop.
"""

import asyncio
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from kvd.copy.cpu import signals
from kvd.copy.cpu.kernel import copy_rows
from kvd.geometry.plan import COLUMNS, Move
from kvd.system.native import compiled, i64, tuned

_MOST_WAITING_BYTES = 64 << 20  # since tenants take no turns here, and no get goes first
_BYTES_PER_THREAD = 512 << 10  # less is copied sooner than another thread wakes
_LEAST_CLAIM_BYTES = 64 << 10

# The words of the board that the threads share. A put's description stays as it is until all of
# its steps are done, so a thread reads it after it has claimed some.
_UNCLAIMED, _UNDONE, _LEAST_CLAIM, _THREADS, _CALL, _BELL, _HEARD, _NEVER = range(8)
_STEPS, _ROWS, _ROW_COUNT, _SLOTS, _KEYS, _PAGES, _PAGES_PER_KEY, _WORDS = range(8, 16)


class Crew:
    """Runs one put at a time, in order. Only one event loop gives it any."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._board = np.zeros(_WORDS, np.int64)
        # One write wakes them all. Else the first might take this core before the next is called.
        call = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_SEMAPHORE)
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        for word, eventfd in (_CALL, call), (_BELL, self._bell):
            self._board[word] = eventfd
            weakref.finalize(self, os.close, eventfd).atexit = False
        self._is_heard = False
        self._waiting: deque[tuple[Move, Callable[[], None]]] = deque()  # the first is running
        self._waiting_bytes = 0
        self.busy_since: float | None = None
        # These calls also load the code, so that no put waits for that.
        nothing = np.zeros((1, 1), np.int64)
        _publish(self._board, nothing, nothing[0, :0], nothing, 1, 1)
        _work(self._board, False)

    def start_thread(self, index: int) -> None:
        """Call it for each index. The new thread keeps to the caller's cores."""
        name = f"layer-{index}"
        threading.Thread(target=self._serve, args=(index,), name=name, daemon=True).start()

    def has_room(self, size: int) -> bool:
        return self._waiting_bytes + size <= _MOST_WAITING_BYTES

    def put(self, move: Move, done: Callable[[], None]) -> None:
        """The loop calls `done` once nothing touches either side.

        The move is not empty, and its arrays are contiguous.
        """
        if not self._is_heard:
            asyncio.get_running_loop().add_reader(self._bell, self._end)
            self._is_heard = True
        if not self._waiting:
            self._start(move)
        self._waiting.append((move, done))
        self._waiting_bytes += move.size

    def _start(self, move: Move) -> None:
        (rows, size), slots, pages = move
        _publish(self._board, rows, slots, pages, size, self._threads)
        self.busy_since = time.monotonic()

    def _end(self) -> None:
        os.eventfd_read(self._bell)
        move, done = self._waiting.popleft()
        self._waiting_bytes -= move.size
        self.busy_since = None
        if self._waiting:
            self._start(self._waiting[0][0])
        done()

    def _serve(self, index: int) -> None:
        # Threads that wake together may be given one core, and this put ends before Linux notices.
        if own := sorted(os.sched_getaffinity(0))[index :: self._threads]:
            with suppress(OSError):  # the cpuset may have just changed
                os.sched_setaffinity(0, own)
        _work(self._board, True)


@compiled
def _at(board: np.ndarray, word: int) -> int:
    return i64(board.ctypes.data) + 8 * word


@compiled
def _publish(
    board: np.ndarray, rows: np.ndarray, slots: np.ndarray, pages: np.ndarray, size: int, most: int
) -> None:
    """Describe a put of `size` bytes a key, and wake up to `most` threads for it."""
    steps, threads = len(rows) * len(slots), min(size * len(slots) // _BYTES_PER_THREAD + 1, most)
    board[_ROWS], board[_ROW_COUNT] = i64(rows.ctypes.data), len(rows)
    board[_SLOTS], board[_KEYS] = i64(slots.ctypes.data), len(slots)
    board[_PAGES], board[_PAGES_PER_KEY] = i64(pages.ctypes.data), pages.shape[1]
    board[_STEPS], board[_UNDONE], board[_THREADS] = steps, steps, threads
    board[_LEAST_CLAIM] = max(_LEAST_CLAIM_BYTES * len(rows) // size, 1)
    signals.swap(_at(board, _UNCLAIMED), steps)
    signals.ring(board[_CALL], threads)


@tuned
def _work(board: np.ndarray, for_ever: bool) -> None:
    while for_ever:
        signals.listen(board[_CALL], _at(board, _HEARD))
        while _copy_some(board):
            pass


@compiled
def _copy_some(board: np.ndarray) -> bool:
    """Returns whether any steps were left. Claims shrink, so that the threads finish together."""
    unclaimed = _at(board, _UNCLAIMED)
    wanted = max(signals.add(unclaimed, 0) // (2 * board[_THREADS]), board[_LEAST_CLAIM])
    left = signals.add(unclaimed, -wanted)
    if left <= 0:
        return False
    start, count = board[_STEPS] - left, min(wanted, left)
    rows = signals.table_at(board[_ROWS], board[_ROW_COUNT], COLUMNS)
    slots = signals.table_at(board[_SLOTS], 1, board[_KEYS])[0]
    pages = signals.table_at(board[_PAGES], board[_KEYS], board[_PAGES_PER_KEY])
    copy_rows(rows, slots, pages, True, start, start + count, board[_NEVER:], 0)
    if signals.add(_at(board, _UNDONE), -count) == count:
        signals.ring(board[_BELL], 1)
    return True
