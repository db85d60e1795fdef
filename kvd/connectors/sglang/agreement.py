"""Lets the ranks of one scheduler decide alike, on what each learns at a time of its own."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

# On the wire, a vote of 0 is less than none, so that one rank can give up for all.
_ZERO, _NO_VOTE = 0, 1


@dataclass(eq=False)
class _Question:
    vote: Callable[[], int | None]
    then: Callable[[int], None]


class Agreement:
    """Settles questions by the least vote, in the same step and order on all ranks of `group`.

    Every rank must ask the same questions in the same step. A pipeline's first stage runs up to
    `lag` steps ahead of its last, so votes are counted that much later.
    """

    def __init__(self, group: Any, lag: int) -> None:
        self._group, self._lag = group, lag
        self._open: dict[_Question, None] = {}
        self._rounds: deque[tuple[list[_Question], Any, Any]] = deque()

    def ask(self, vote: Callable[[], int | None], then: Callable[[int], None]) -> None:
        """Calls `then` once: when no rank's `vote` is None any more, or when any is 0."""
        self._open[_Question(vote, then)] = None

    def step(self) -> None:
        questions, work = list(self._open), None
        votes: Any = [_encoded(question.vote()) for question in questions]
        if questions and self._group:
            votes = torch.tensor(votes, device="cpu")
            work = dist.all_reduce(votes, dist.ReduceOp.MIN, self._group, async_op=True)
        self._rounds.append((questions, votes, work))
        if len(self._rounds) <= self._lag:
            return
        questions, votes, work = self._rounds.popleft()
        if work:
            work.wait()
            votes = votes.tolist()
        for question, least in zip(questions, votes, strict=True):
            if least != _NO_VOTE and question in self._open:
                del self._open[question]
                question.then(max(least - 1, 0))

    def all_say(self, yes: bool) -> bool:
        """Waits for the other ranks, so it is not for a pipeline."""
        votes = torch.tensor([int(yes)], device="cpu")
        if self._group:
            dist.all_reduce(votes, dist.ReduceOp.MIN, self._group)
        return bool(votes)


def _encoded(vote: int | None) -> int:
    return _NO_VOTE if vote is None else vote + 1 if vote else _ZERO
