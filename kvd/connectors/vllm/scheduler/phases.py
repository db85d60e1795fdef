"""The phases of a request's life in the scheduler's half, and the transitions between them."""

from enum import Enum, auto


class Phase(Enum):
    """Where a request stands. Saves are no phase: they hold their own pages, and may outlast it."""

    NAMING = auto()  # its adapter and media are being hashed, so it has no keys yet
    QUEUED = auto()  # it has keys, and is too far back in vLLM's queue to be looked up
    LOOKUP = auto()  # it has been looked up, and its hit is leased until vLLM gives it pages
    LOADING = auto()  # the workers copy its hit into its pages
    LOAD_ENDED = auto()  # its load succeeded or failed, and vLLM has yet to take it up again
    RUNNING = auto()  # it computes, and the blocks that it fills are saved
    DRAINING = auto()  # it would be done, but its load is still in flight
    DONE = auto()  # it has ended, or goes on without kvd


# Every transition that may happen, with its cause. `Requests.move` goes by this table.
TRANSITIONS = {
    (Phase.NAMING, Phase.QUEUED): "its inputs have names",
    (Phase.NAMING, Phase.DONE): "its KV has no certain name",
    (Phase.QUEUED, Phase.LOOKUP): "it nears the head of the queue, or brings a ticket",
    (Phase.QUEUED, Phase.DONE): "it ends, or a reset leaves it without keys",
    (Phase.LOOKUP, Phase.QUEUED): "a reset gives it new keys",
    (Phase.LOOKUP, Phase.LOADING): "vLLM gives it pages, and takes kvd's hit",
    (Phase.LOOKUP, Phase.RUNNING): "vLLM gives it pages, and kvd has nothing to add",
    (Phase.LOOKUP, Phase.DONE): "it ends, or a reset leaves it without keys",
    (Phase.LOADING, Phase.LOAD_ENDED): "every rank's copy has ended",
    (Phase.LOADING, Phase.DRAINING): "it ends, or a reset leaves it without keys",
    (Phase.LOAD_ENDED, Phase.RUNNING): "vLLM schedules it with the pages that it has",
    (Phase.LOAD_ENDED, Phase.LOOKUP): "a failed load or a reset has cost it its pages",
    (Phase.LOAD_ENDED, Phase.DONE): "it ends, or a reset leaves it without keys",
    (Phase.RUNNING, Phase.LOOKUP): "vLLM preempts it",
    (Phase.RUNNING, Phase.DONE): "it ends, or a reset leaves it without keys",
    (Phase.DRAINING, Phase.DONE): "every rank's copy has ended",
}

# Those in which vLLM has admitted a request, so that it counts against the engine's limit.
ADMITTED = Phase.LOADING, Phase.LOAD_ENDED, Phase.RUNNING
# Those in which a request has keys, and kvd may yet move its KV.
KEYED = Phase.QUEUED, Phase.LOOKUP, *ADMITTED
