"""What the scheduler's half remembers of each request."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kvd.connectors.common.logs import log
from kvd.connectors.vllm.handoff_params import Handoff
from kvd.connectors.vllm.scheduler.fanout import Query
from kvd.connectors.vllm.scheduler.phases import TRANSITIONS, Phase
from kvd.geometry.key_chain import KeyChain


@dataclass
class LookupState:
    """From a request's lookup until its load has ended."""

    query: Query | None = None  # None: there was nothing to look up, or its lease has ended
    tokens: int = 0  # that the query's keys stand for
    has_tickets: bool = False  # so it also leases what is only handed off


@dataclass
class LoadState:
    """What a request has of its prompt, and what kvd adds."""

    allowed: bool = True  # not again after a failure, or the scheduler would loop
    has_failed: bool = False  # so its tokens are counted already
    required: int = 0  # leading tokens that this engine cannot compute
    local: int = 0  # the tokens that the engine had itself
    hit: int = 0  # the tokens that it will have after the load
    followed_at: int | None = None  # its `local` when it last waited for another's load


@dataclass
class SaveState:
    """How far a request's KV is saved."""

    allowed: bool = False
    has_run: bool = False  # since it was last admitted
    borrows_kv: bool = False  # a sibling connector loaded some of it
    saved: int = 0  # leading keys that are stored or on their way
    in_flight: int = 0


@dataclass
class HandoffState:
    """A hand-off to this engine, which it has `received`, or from it, under a `promise`."""

    tokens: int = 0
    received: Handoff | None = None  # until it is admitted
    promise: Query | None = None
    promised_keys: list[bytes] = field(default_factory=list)  # until their last save has begun
    began: float = 0.0


@dataclass(eq=False)
class RequestState:
    """One of vLLM's requests, its phase, and a part for each job."""

    request: Any
    phase: Phase = Phase.NAMING  # only `Requests.move` sets it
    is_sound: bool = True  # all its transitions were in the table
    media_hashes: list[Future | None] = field(default_factory=list)  # while it is NAMING
    chain: KeyChain = field(init=False, repr=False)  # from QUEUED on
    blocks: Any = None  # vLLM's `KVCacheBlocks`, as of its last admission
    lookup: LookupState = field(default_factory=LookupState)
    load: LoadState = field(default_factory=LoadState)
    save: SaveState = field(default_factory=SaveState)
    handoff: HandoffState = field(default_factory=HandoffState)


class Requests:
    """The states of the engine's unfinished requests, by id and by phase."""

    def __init__(self) -> None:
        self.transitions: Counter[tuple[Phase, Phase]] = Counter()  # all that were made
        self._by_id: dict[str, RequestState] = {}
        self._by_phase: dict[Phase, dict[RequestState, None]] = {phase: {} for phase in Phase}

    def __iter__(self) -> Iterator[RequestState]:
        return iter(self._by_id.values())

    def __getitem__(self, request_id: str) -> RequestState:
        return self._by_id[request_id]

    def get(self, request_id: str) -> RequestState | None:
        return self._by_id.get(request_id)

    def in_phase(self, phase: Phase) -> list[RequestState]:
        return list(self._by_phase[phase])

    def count(self, *phases: Phase) -> int:
        return sum(len(self._by_phase[phase]) for phase in phases)

    def add(self, request: Any) -> RequestState:
        state = self._by_id[request.request_id] = RequestState(request)
        self._by_phase[state.phase][state] = None
        return state

    def remove(self, state: RequestState) -> None:
        """Forgets the id of a request that has ended. It may still be DRAINING."""
        del self._by_id[state.request.request_id]

    def move(self, state: RequestState, phase: Phase) -> None:
        """Takes a request to its next phase.

        A transition that is not in the table is made too, since vLLM has made it and the engine
        must go on. But the request's pages are then in doubt, so it loads and saves no more.
        """
        transition = state.phase, phase
        self.transitions[transition] += 1
        if transition not in TRANSITIONS:
            state.is_sound = False
            if self.transitions[transition] == 1:
                log.error(
                    "kvd: request %r went from %s to %s, which kvd does not expect of vLLM. Such "
                    "requests go on without the cache. Please report this, with vLLM's version.",
                    state.request.request_id,
                    state.phase.name,
                    phase.name,
                )
        self._by_phase[state.phase].pop(state, None)
        state.phase = phase
        if phase is not Phase.DONE:
            self._by_phase[phase][state] = None
