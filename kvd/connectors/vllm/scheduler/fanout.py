"""Asks every node of the engine, and joins their answers.

The scheduler asks its own node's daemon itself. Calls for other nodes travel with the next step.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from kvd.connectors.common.leases import LeaseAnswer, LeaseCall, Leases
from kvd.connectors.vllm.messages import Plan
from kvd.connectors.vllm.settings import Settings


@dataclass(eq=False)
class Query:
    """A lookup or a promise on every node, and the answers so far."""

    call: LeaseCall
    node_count: int
    answers: list[LeaseAnswer] = field(default_factory=list)
    # To earlier tries. What those have fetched, a later one finds in memory.
    earlier: list[LeaseAnswer] = field(default_factory=list)

    @property
    def answered(self) -> bool:
        return len(self.answers) == self.node_count

    @property
    def reached_all(self) -> bool:
        return all(answer.blocks is not None for answer in self.answers)

    @property
    def count(self) -> int:
        """The leading blocks that every node has leased."""
        return min(answer.blocks or 0 for answer in self.answers) if self.answered else 0

    @property
    def tickets(self) -> list[str]:
        """One ticket from every node, or none."""
        tickets = [answer.ticket for answer in self.answers if answer.ticket]
        return tickets if len(tickets) == self.node_count else []


class Fanout:
    """Sends each lease call to all of the engine's nodes. `outbox` has those for the next step."""

    def __init__(self, settings: Settings, plan: Plan) -> None:
        own = plan.nodes.get(plan.scheduler_node)
        self._own = (
            Leases(settings.socket, settings.timeout, plan.model, own.shards, own.reused)
            if own
            else None
        )
        self._count = len(plan.nodes)
        self._has_gaps = any(group.window or group.state for group in plan.model.groups.values())
        self._has_others = self._count > bool(own)
        self._numbers = itertools.count()
        self._open: dict[int, Query] = {}
        self.outbox: list[LeaseCall] = []
        self.others_answer = True  # other nodes' daemons did, when they were last asked

    @property
    def stalled(self) -> bool:
        return self._own is not None and self._own.stalled

    def ask(
        self, verb: Literal["lookup", "promise"], keys: list[bytes], tickets: Sequence[str] = ()
    ) -> Query:
        query = Query(LeaseCall(verb, next(self._numbers), keys, tickets), self._count)
        self._open[query.call.number] = query
        self.send(query.call)
        return query

    def release(self, query: Query) -> None:
        """Ends its leases, and those of the tickets that it pulled with."""
        self._open.pop(query.call.number, None)
        self.send(query.call._replace(verb="release", keys=()))

    def end_tickets(self, tickets: Sequence[str]) -> None:
        """Ends tickets that nothing will pull with."""
        if tickets:
            self.send(LeaseCall("release", next(self._numbers), tickets=tickets))

    def probe(self) -> None:
        if self._own:
            self._own.probe()

    def settle(self, promise: Query) -> None:
        self.send(LeaseCall("settle", promise.call.number))

    def collect(self, reported: Sequence[LeaseAnswer] = ()) -> None:
        """Gives each query its new answers: this node's, and those that workers `reported`."""
        if reported:
            self.others_answer = all(answer.blocks is not None for answer in reported)
        for answer in (*reported, *(self._own.answers() if self._own else ())):
            if query := self._open.get(answer.number):
                query.answers.append(answer)
                if query.answered:
                    del self._open[answer.number]
                    self._agree(query)

    def close(self) -> None:
        if self._own:
            self._own.close()

    def _agree(self, query: Query) -> None:
        """Asks again for the shortest hit, if the nodes' differ and a node's may be of no use.

        A node has leased the window or the state at the end of its own hit. It may have no other.
        """
        call, count = query.call, query.count
        differ = count and any(answer.blocks != count for answer in query.answers)
        if differ and self._has_gaps and call.verb == "lookup":
            query.earlier += query.answers
            query.call, query.answers = call._replace(number=next(self._numbers)), []
            self._open[query.call.number] = query
            self.send(LeaseCall("lookup", query.call.number, call.keys[:count]))
            self.send(LeaseCall("release", call.number))

    def send(self, call: LeaseCall) -> None:
        """Gives a call to every node."""
        if self._own:
            self._own.submit(call)
        if self._has_others:
            self.outbox.append(call)
