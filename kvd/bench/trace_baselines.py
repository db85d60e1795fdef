"""What other policies, and the best possible one, hit on a trace, with blocks of one size.

A hit counts only as part of a prefix. Each policy takes a prompt in tail first, so that the tail
goes first, and evicts afterwards: unlike a real pool, it need not find room for the whole prompt.
"""

import heapq
from collections import OrderedDict
from collections.abc import Container, Sequence

Trace = Sequence[Sequence[int]]
_Queue = OrderedDict[int, int]  # blocks, the oldest first, each with its hits


def lru_hits(trace: Trace, pool: int) -> int:
    """A prompt loses its tail first."""
    cached: OrderedDict[int, None] = OrderedDict()
    hits = 0
    for request in trace:
        hits += _leading(request, cached)
        for block in reversed(request):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > pool:
            cached.popitem(last=False)
    return hits


def slru_hits(trace: Trace, pool: int) -> int:
    """Segmented LRU, in the better of two forms: the classic one, and one with ghosts."""
    return max(_slru(trace, pool, 0.8, 0), _slru(trace, pool, 0.9, 4 * pool))


def s3_fifo_hits(trace: Trace, pool: int) -> int:
    """S3-FIFO (Yang et al., SOSP 2023), in the best of four forms.

    A block moves to the main queue after one hit, or after two as in its authors' libCacheSim.
    The first blocks fill the small queue, or both as in that library's later version.
    """
    return max(_s3_fifo(trace, pool, hits, both) for hits in (1, 2) for both in (False, True))


def optimal_hits(trace: Trace, pool: int) -> int:
    """Belady's rule: drop the block whose next use is furthest off, even if it has just come."""
    cached: dict[int, tuple[int, int, int]] = {}
    heap: list[tuple[int, int, int]] = []
    hits = 0
    for request, next_uses in zip(trace, _next_uses(trace), strict=True):
        hits += _leading(request, cached)
        for depth, (block, next_use) in enumerate(zip(request, next_uses, strict=True)):
            cached[block] = (-next_use, -depth, block)
            heapq.heappush(heap, cached[block])
        while len(cached) > pool:
            entry = heapq.heappop(heap)
            if cached.get(entry[2]) == entry:
                del cached[entry[2]]
    return hits


def _slru(trace: Trace, pool: int, protected_share: float, most_ghosts: int) -> int:
    probation, protected, ghosts = _Queue(), _Queue(), _Queue()
    hits = 0
    for request in trace:
        hits += _leading(request, probation, protected)
        for block in reversed(request):
            known = [queue.pop(block, None) for queue in (probation, protected, ghosts)]
            (probation if known == [None] * 3 else protected)[block] = 0
        while len(protected) > protected_share * pool:
            probation[protected.popitem(last=False)[0]] = 0
        while len(probation) + len(protected) > pool:
            ghosts[probation.popitem(last=False)[0]] = 0
        while len(ghosts) > most_ghosts:
            ghosts.popitem(last=False)
    return hits


def _s3_fifo(trace: Trace, pool: int, hits_to_move: int, filling: bool) -> int:
    small, main, ghosts = _Queue(), _Queue(), _Queue()
    hits, small_size = 0, pool // 10
    main_size = pool - small_size
    for request in trace:
        hits += _leading(request, small, main)
        for block in reversed(request):
            if block in small or block in main:
                queue = small if block in small else main
                queue[block] = min(queue[block] + 1, 3)
            else:
                spills = filling and len(small) >= small_size and len(main) < main_size
                (main if ghosts.pop(block, None) is not None or spills else small)[block] = 0
        while len(small) + len(main) > pool:
            filling = False
            if len(main) > main_size or not small:
                block, count = main.popitem(last=False)
                if count:
                    main[block] = count - 1
            else:
                block, count = small.popitem(last=False)
                (main if count >= hits_to_move else ghosts)[block] = 0
        while len(ghosts) > main_size:
            ghosts.popitem(last=False)
    return hits


def _next_uses(trace: Trace) -> list[list[int]]:
    """For each block of each request, the number of the next request that has it."""
    upcoming: dict[int, int] = {}
    found = []
    for number in reversed(range(len(trace))):
        found.append([upcoming.get(block, len(trace)) for block in trace[number]])
        upcoming.update(dict.fromkeys(trace[number], number))
    return found[::-1]


def _leading(request: Sequence[int], cached: Container[int], more: Container[int] = ()) -> int:
    missing = (i for i, block in enumerate(request) if block not in cached and block not in more)
    return next(missing, len(request))
