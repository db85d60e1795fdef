"""Long work in steps, between which the event loop serves others.

Such work is a generator that yields after each step. An empty call takes several turns of the
loop and waits for a step in each, so a step should take well under a millisecond.
"""

import asyncio
from collections.abc import Generator, Iterable
from typing import TypeVar

_T = TypeVar("_T")
Steps = Generator[None, None, _T]

SHORT_GET_BYTES = 4 << 20  # long work takes care not to delay a get of up to so many
STEP = 1024  # blocks
_GROUP_BLOCKS = 256  # take as long as it does to begin on another group
_BLOCKS_FOR_A_TURN = 128


def is_long(sizes: Iterable[int]) -> bool:
    """Whether work on groups of so many blocks is too much to do at once."""
    return sum(size + _GROUP_BLOCKS for size in sizes) > 12 * STEP


def spans(start: int, stop: int) -> list[slice]:
    """A slice for each step. Most requests are a few steps' worth, and are not cut."""
    if 0 < stop - start <= 4 * STEP:
        return [slice(start, stop)]
    return [slice(first, min(first + STEP, stop)) for first in range(start, stop, STEP)]


async def stand_back(blocks: int = STEP // 2) -> None:
    """Let the loop turn between two steps: the more often, the more blocks they are for.

    A request that has come meanwhile takes several turns to reach its next real wait, and so it
    waits for only one or two such steps. Idle turns are quick.
    """
    for _ in range(blocks // _BLOCKS_FOR_A_TURN):
        await asyncio.sleep(0)


def at_once(steps: Steps[_T]) -> _T:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


async def in_turns(steps: Steps[_T], long: bool = True) -> _T:
    """Take a step in each turn, or all at once unless `long`. A cancel closes the generator."""
    try:
        while True:
            next(steps)
            if long:
                await asyncio.sleep(0)
    except StopIteration as end:
        return end.value
    finally:
        steps.close()


def to_the_end(steps: Steps[None], long: bool) -> "asyncio.Future[None]":
    """As `in_turns`, but it begins now, and goes on whether or not anybody waits for it."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[None] = loop.create_future()

    def step() -> None:
        try:
            next(steps)
            while not long:
                next(steps)
        except StopIteration:
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)
        else:
            loop.call_soon(step)

    step()
    return asyncio.shield(done)
