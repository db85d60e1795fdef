"""What the scheduler's half remembers of a request."""

from dataclasses import dataclass, field
from typing import Any

from kvd.connectors.common.key_chain import KeyChain
from kvd.connectors.vllm.handoff_params import Handoff
from kvd.connectors.vllm.scheduler.fanout import Question


@dataclass(eq=False)
class Tracked:
    request: Any
    chain: KeyChain

    # From its arrival, or its preemption, until its load ends:
    looked_up: bool = False
    lookup: Question | None = None
    lookup_tokens: int = 0  # that the lookup's keys stand for
    local: int = 0  # the tokens that the engine had itself
    hit: int = 0  # the tokens that it will have after the load
    may_load: bool = True  # not again after a failure, or the scheduler would loop
    followed_at: int | None = None  # its `local` when it last waited for another's load

    # From its admission:
    blocks: Any = None
    has_run: bool = False
    borrows_kv: bool = False  # a sibling connector loaded some of it
    may_save: bool = False
    saved: int = 0  # leading keys that are stored or on their way
    open_saves: int = 0

    # A hand-off, to this engine or from it:
    handoff_tokens: int = 0
    received: Handoff | None = None
    promise: Question | None = None
    promised_keys: list[bytes] = field(default_factory=list)  # until their last save has begun
    began: float = 0.0
