"""What LRU and the best possible policy hit on a trace, with blocks of one size."""

import heapq
from collections import OrderedDict
from collections.abc import Container, Sequence

Trace = Sequence[Sequence[int]]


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


def _next_uses(trace: Trace) -> list[list[int]]:
    """For each block of each request, the number of the next request that has it."""
    upcoming: dict[int, int] = {}
    found = []
    for number in reversed(range(len(trace))):
        found.append([upcoming.get(block, len(trace)) for block in trace[number]])
        upcoming.update(dict.fromkeys(trace[number], number))
    return found[::-1]


def _leading(request: Sequence[int], cached: Container[int]) -> int:
    return next((i for i, block in enumerate(request) if block not in cached), len(request))
