"""Asks every node of the engine, and joins their answers.

The scheduler asks its own node's daemon itself. Orders for other nodes travel with the next step.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvd.connectors.common.leases import LeaseAnswer, LeaseCall, Leases
from kvd.connectors.vllm.messages import Plan
from kvd.connectors.vllm.settings import Settings


@dataclass(eq=False)
class Question:
    order: LeaseCall
    nodes: int
    answers: list[LeaseAnswer] = field(default_factory=list)

    @property
    def answered(self) -> bool:
        return len(self.answers) == self.nodes

    @property
    def reached_all(self) -> bool:
        return all(answer.blocks is not None for answer in self.answers)

    @property
    def count(self) -> int:
        """The leading blocks that every node has leased."""
        return min(answer.blocks or 0 for answer in self.answers) if self.answered else 0

    @property
    def tickets(self) -> list[str]:
        """One from every node, or none."""
        tickets = [answer.ticket for answer in self.answers if answer.ticket]
        return tickets if len(tickets) == self.nodes else []


class Nodes:
    def __init__(self, settings: Settings, plan: Plan) -> None:
        own = plan.nodes.get(plan.scheduler_node)
        self._own = (
            Leases(settings.socket, settings.timeout, plan.model, own.shards) if own else None
        )
        self._count = len(plan.nodes)
        self._has_others = self._count > bool(own)
        self._numbers = itertools.count()
        self._open: dict[int, Question] = {}
        self.outbox: list[LeaseCall] = []

    @property
    def stalled(self) -> bool:
        return self._own is not None and self._own.stalled

    def ask(
        self, verb: Literal["lookup", "promise"], keys: list[bytes], tickets: Sequence[str] = ()
    ) -> Question:
        question = Question(LeaseCall(verb, next(self._numbers), keys, tickets), self._count)
        self._open[question.order.number] = question
        self._send(question.order)
        return question

    def release(self, question: Question) -> None:
        """End its leases, and those of the tickets that it pulled with."""
        self._open.pop(question.order.number, None)
        self._send(question.order._replace(verb="release", keys=()))

    def end(self, tickets: Sequence[str]) -> None:
        """End tickets that nothing will pull with."""
        if tickets:
            self._send(LeaseCall("release", next(self._numbers), tickets=tickets))

    def probe(self) -> None:
        if self._own:
            self._own.probe()

    def settle(self, promise: Question) -> None:
        self._send(LeaseCall("settle", promise.order.number))

    def collect(self, reported: Sequence[LeaseAnswer] = ()) -> None:
        for answer in (*reported, *(self._own.answers() if self._own else ())):
            if question := self._open.get(answer.number):
                question.answers.append(answer)
                if question.answered:
                    del self._open[answer.number]

    def close(self) -> None:
        if self._own:
            self._own.close()

    def _send(self, order: LeaseCall) -> None:
        if self._own:
            self._own.submit(order)
        if self._has_others:
            self.outbox.append(order)
