"""What the scheduler's half of the connector and the workers' halves tell each other."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

import kvd
from kvd.connectors.common.description import Description
from kvd.connectors.common.leases import LeaseAnswer, LeaseCall
from kvd.protocol.hits import Tokens


class Kind(NamedTuple):
    """Layers of one kind form one `kvd.Group`, however vLLM has dealt them into block tables."""

    kv_heads: int
    head_dim: int
    dtype: str
    planes: int = 1
    window: int | None = None
    state: bool = False
    encoding: str = ""
    role: str = ""  # what it holds, unless that is K and V, or a recurrent state


class Rule(Enum):
    """How a block table departs from keeping all tokens, a window or one state."""

    PLAIN = "plain"
    CHUNK = "chunk"  # its window begins at the last multiple of its size
    DRAFT = "draft"  # a window that has pages only near the end of each step
    PROMPT = "prompt"  # past the prompt, its KV depends on where the prompt ended
    HOST = "host"  # its pages lie in a pool on the host, and are written some steps late
    HANDOFF = "handoff"  # a ring or a window that vLLM rebuilds after a hit, stored as a state


class Part(NamedTuple):
    """One rank's layers of one kind in one block table."""

    table: int  # the index of vLLM's KV cache group
    span: int  # the tokens that one block of that table stands for, over all ranks
    kind: Kind
    shard: kvd.Shard
    rule: Rule = Rule.PLAIN
    names: tuple[str, ...] = ()  # vLLM's, for the shard's layers
    is_numbers: bool = True  # each element is one number, so `verify` can compare it
    unknown: str = ""  # what kvd does not know about its pages
    page: int = 0  # which of its table's `pages` it takes

    @property
    def is_compared(self) -> bool:
        """Whether `verify` looks at it."""
        return self.is_numbers and not self.kind.state and self.rule is not Rule.HOST


@dataclass
class Rank(KVConnectorHandshakeMetadata):
    """What a worker says of itself at start."""

    number: int
    node: str
    parts: list[Part]
    notes: dict[str, tuple]  # by layer name: what else gives its bytes their meaning
    alone: bool = True  # the engine has no other connector, which only its workers can see
    weights: str | None = None  # the digest of its node's copy
    uncacheable: str = ""  # why it has no parts


class Table(NamedTuple):
    """One of vLLM's block tables."""

    span: int
    window: int | None
    state: bool
    rule: Rule = Rule.PLAIN
    every: int = 1  # before a prompt's end, only one in so many keys is saved
    pages: int = 1  # that a state has: a replayed window's are a request's last few

    @property
    def is_reused(self) -> bool:
        return self.rule is not Rule.HANDOFF


class Node(NamedTuple):
    """The ranks of an engine that reach one daemon."""

    leader: int  # the rank that takes this node's leases, unless the scheduler runs there
    shards: list[kvd.Shard] | None  # None: the whole model
    reused: list[kvd.Shard] | None = None  # those that a hit needs, if a hand-off needs more


class Plan(NamedTuple):
    """The scheduler's answer to all the ranks."""

    model: kvd.Model
    groups: dict[Kind, str]
    tables: dict[int, Table]
    nodes: dict[str, Node]
    scheduler_node: str
    # By rank and index of its part: the layers that it saves, where replicas save the others.
    shares: dict[tuple[int, int], tuple[int, ...]] = {}  # noqa: RUF012
    description: Description = Description("", {})

    @property
    def has_state(self) -> bool:
        """Whether some layers are recurrent."""
        return any(table.state and table.is_reused for table in self.tables.values())

    def follows(self, rule: Rule) -> bool:
        """Whether some table has this rule."""
        return any(table.rule is rule for table in self.tables.values())


class Copy(NamedTuple):
    """One put or get, for each part of a table."""

    table: int
    keys: list[bytes]
    blocks: list[int]
    tail: int | None = None
    may_decline: bool = False  # a put that no hand-off or retention counts on


class Load(NamedTuple):
    """The gets that bring one request its hit."""

    copies: list[Copy]  # none: it cannot be done, and is to be reported as failed
    blocks: list[int]  # the request's blocks that it fills


class Check(NamedTuple):
    """Work for every rank: compare some blocks of a hit with the pages that were computed."""

    number: int
    keys: list[bytes]  # from the first block that is compared to the end of the hit
    # By table, then by key: the table's blocks, with None for each that is not to be compared.
    blocks: dict[int, list[list[int | None]]]


class Difference(NamedTuple):
    """The first layer in which a stored block is further from the computed one than rounding."""

    block: int  # an index in the check's keys
    layer: int
    error: float
    tolerance: float


class Verdict(NamedTuple):
    """One rank's answer to a check."""

    number: int
    compared: list[int]  # indices in the check's keys
    differences: list[Difference]


WEIGHTS = 0  # as the subject of an event; adapters' ids start at 1


class ModelEvent(NamedTuple):
    """What has become of one rank's weights, or of one of its adapters."""

    rank: int
    number: int
    kind: Literal["changed", "evicted", "named"]
    subject: int
    request_id: str = ""  # that asked for the name
    name: str | None = None
    lasts: bool = False  # it is in memory, so the name holds until a further event


@dataclass
class Step(KVConnectorMetadata):
    """The workers' work in one step of the engine. The first also has the plan."""

    plan: Plan | None = None
    checks: list[Check] = field(default_factory=list, kw_only=True)
    # For the first node's daemon, if the scheduler's node has none.
    tokens: list[Tokens] = field(default_factory=list, kw_only=True)
    lease_calls: list[LeaseCall] = field(default_factory=list)
    loads: dict[str, Load] = field(default_factory=dict)
    saves: dict[int, list[Copy]] = field(default_factory=dict)
    acked: dict[int, int] = field(default_factory=dict)  # the number of each rank's last event
    adapters_to_name: dict[str, Any] = field(default_factory=dict)  # by request
    load_adapters: dict[str, Any] = field(default_factory=dict)  # by request


@dataclass
class Report(KVConnectorWorkerMetadata):
    """What has ended or changed on the workers since their last report."""

    verdicts: list[Verdict] = field(default_factory=list, kw_only=True)
    answers: list[LeaseAnswer]
    saves: list[tuple[int, bool]]  # one (number, success) from each rank
    events: list[ModelEvent] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(
            self.answers + other.answers,
            self.saves + other.saves,
            self.events + other.events,
            verdicts=self.verdicts + other.verdicts,
        )
