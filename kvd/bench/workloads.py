"""Seeded traffic of several kinds, each of which rewards another eviction policy.

A workload is an endless iterator of prompts. A prompt is a list of blocks, and equal numbers mean
an equal prefix.
"""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator

Prompts = Iterator[list[int]]
Lengths = tuple[int, int]  # the least and the most blocks


class Traffic:
    """Makes workloads that share no block, from one seed."""

    def __init__(self, seed: int | str) -> None:
        self._random, self._blocks = random.Random(seed), itertools.count()

    def documents(self, count: int, skew: float, lengths: Lengths) -> Prompts:
        """A new question about a shared document, which is drawn by Zipf's law."""
        documents = [self._new(lengths) for _ in range(count)]
        weights = list(itertools.accumulate(rank**-skew for rank in range(1, count + 1)))
        while True:
            yield self._random.choices(documents, cum_weights=weights)[0] + self._new((1, 3))

    def one_offs(self, lengths: Lengths) -> Prompts:
        """Prompts that never come again."""
        while True:
            yield self._new(lengths)

    def loop(self, blocks: float, lengths: Lengths) -> Prompts:
        """The same prompts in the same order, with so many blocks in all."""
        prompts = []
        while blocks > 0:
            prompts.append(self._new(lengths))
            blocks -= len(prompts[-1])
        return itertools.cycle(prompts)

    def shifting(self, count: int, skew: float, lengths: Lengths, period: int) -> Prompts:
        """Documents, all of which are replaced after each `period` of requests."""
        while True:
            yield from itertools.islice(self.documents(count, skew, lengths), period)

    def drifting(self, count: int, lengths: Lengths, period: int) -> Prompts:
        """Documents that lose readers as newer ones come, one in each `period` of requests."""
        documents = [self._new(lengths) for _ in range(count)]
        while True:
            documents = [self._new(lengths), *documents[:-1]]
            for _ in range(period):
                yield documents[int(count * self._random.random() ** 2)] + self._new((1, 3))

    def chats(self, turns: float, pause: float, lengths: Lengths) -> Prompts:
        """Conversations that grow. `turns` is their mean, and `pause` the median in requests."""
        system = self._new((2, 2))
        waiting: list[tuple[float, list[int]]] = []
        for now in itertools.count():
            if waiting and waiting[0][0] <= now:
                prompt = heapq.heappop(waiting)[1] + self._new((1, 4))
            else:
                prompt = system + self._new(lengths)
            if self._random.random() > 1 / turns:
                heapq.heappush(waiting, (now + pause * self._random.lognormvariate(0, 1), prompt))
            yield prompt

    def recent(self, depth: float, lengths: Lengths) -> Prompts:
        """The more recent a prompt, the likelier it comes again. That suits LRU."""
        stack: list[list[int]] = []
        while True:
            back = int(self._random.expovariate(1 / depth))
            again = back < len(stack) and self._random.random() < 0.7
            stack.append(stack.pop(-1 - back) if again else self._new(lengths))
            yield stack[-1]

    def rollouts(self, samples: int, batch: int, lengths: Lengths) -> Prompts:
        """Batches in which each prompt is sampled so many times, in any order, and never again."""
        while True:
            prompts = [self._new(lengths) for _ in range(batch)] * samples
            self._random.shuffle(prompts)
            for prompt in prompts:
                yield prompt + self._new((1, 4))

    def mix(self, *shares: tuple[float, Prompts]) -> Prompts:
        """Several workloads at once, each with its share of the requests."""
        weights, workloads = zip(*shares, strict=True)
        while True:
            yield next(self._random.choices(workloads, weights)[0])

    def phases(self, *spells: tuple[int, Prompts]) -> Prompts:
        """Several workloads in turn, each for so many requests."""
        for requests, workload in itertools.cycle(spells):
            yield from itertools.islice(workload, requests)

    def _new(self, lengths: Lengths) -> list[int]:
        return list(itertools.islice(self._blocks, self._random.randint(*lengths)))


# Each takes the pool's size, which only the loops heed. The policy was not tuned on these.
WORKLOADS: dict[str, Callable[[Traffic, int], Prompts]] = {
    "documents": lambda t, _: t.documents(600, 0.9, (10, 50)),
    "one-offs": lambda t, _: t.mix(
        (5, t.documents(150, 0.7, (10, 40))), (1, t.one_offs((80, 240)))
    ),
    "loop": lambda t, pool: t.loop(1.15 * pool, (15, 45)),
    "shifting": lambda t, _: t.shifting(200, 0.9, (10, 50), 700),
    "drifting": lambda t, _: t.drifting(200, (10, 50), 6),
    "chats": lambda t, _: t.chats(5, 50, (4, 30)),
    "recent": lambda t, _: t.recent(45, (10, 50)),
    "rollouts": lambda t, _: t.rollouts(8, 96, (10, 50)),
    "mix": lambda t, pool: t.mix(
        (4, t.chats(4, 25, (4, 30))),
        (3, t.shifting(80, 1.0, (10, 50), 400)),
        (2, t.loop(0.6 * pool, (15, 45))),
        (0.5, t.one_offs((80, 240))),
    ),
    "phases": lambda t, pool: t.phases(
        (700, t.documents(300, 1.0, (10, 50))),
        (700, t.chats(6, 30, (4, 30))),
        (40, t.one_offs((80, 240))),
        (700, t.loop(1.3 * pool, (15, 45))),
    ),
}


def generate(name: str, pool: int, requests: int, seed: int = 0) -> list[list[int]]:
    """The first requests of one of `WORKLOADS`."""
    return list(itertools.islice(WORKLOADS[name](Traffic(f"{name} {seed}"), pool), requests))
