"""The eviction policy's tables. None of it lies in the pool's file, or outlives the process."""

import time
from typing import NamedTuple

import numpy as np

from kvd.store.eviction.classes import CLASSES, EPOCHS_PER_POOL
from kvd.store.index.tables import ACCOUNTS, MAX_IDS
from kvd.system.native import compiled, i64

HORIZON = 16 * EPOCHS_PER_POOL  # older blocks count as this old
AGE_EDGES = (0, 1, 2, 3, 4, 6, 8, 11, 15, 21, 30, 45, 70, 110, 170, HORIZON)
AGE_BINS = len(AGE_EDGES) - 1
BIN_OF = np.repeat(np.arange(AGE_BINS), np.diff(AGE_EDGES))

# The rankings that compete. STEADY and QUICK go by hit density, with a long and a short memory.
# PACED does too, but guesses that the shorter a block's last pause, the sooner it returns. That
# helps while there are few hits to learn from. RECENT is LRU, and FREQUENT is nearly LFU. CAREFUL
# is the leader's ranking, with the newest blocks last.
SHADOWS = 6
PACED, STEADY, QUICK, RECENT, FREQUENT, CAREFUL = range(SHADOWS)
PROTECTED = 1e9  # the rank of what goes last

GHOSTS_PER_BLOCK, GHOST_WAYS = 3, 8
EXPECTED_KEYS = 1 << 15
SECONDS_BINS = 19  # under 1, 2, 4 ... seconds, and the rest

ROW = np.dtype(
    [
        ("touched", "i8"),  # in nanoseconds; no two are equal
        ("older", "u4"),  # its neighbours in a queue, or 0
        ("newer", "u4"),
        ("parent", "u4"),
        ("children", "u4"),
        ("epoch", "u2"),  # of its last touch
        ("generation", "u1"),  # changes when the row is given up
        ("parent_generation", "u1"),
        ("uses", "u1"),
        ("trait", "u1"),
        ("step", "u1"),  # how far its current use has come
        ("began", "u1"),  # the epoch of that step
    ]
)
STATE = np.dtype(  # each account has its own clock, lessons and queues
    [
        ("heads", "i8"),  # the row of its first queue's head
        ("now", "i8"),  # the latest `touched`
        ("admitted", "i8"),  # `now` at the latest admission
        ("epoch", "i8"),
        ("reread", "f8"),  # the epochs that reads have added to those of writes
        ("careful_until", "i8"),  # an epoch; until then, blocks are taken to be put in parts
        ("patience", "i8"),  # the epochs for which an unfinished block waits
        ("ghost_buckets", "i8"),
        ("ghosts_per_block", "f8"),
        ("expected", "i8"),  # keys noted so far. This and the next two are account 0's, for all
        ("matched", "i8"),  # where the latest one was found
        ("written_behind", "i8"),  # whether a disk copies new blocks
        ("first", "i8", CLASSES),  # the age that goes first; -1: none; HORIZON: to be found
        ("cohorts", "i8", (CLASSES, HORIZON)),  # blocks, there or evicted, by their epoch
        ("reused", "f8", (2, CLASSES, AGE_BINS)),  # in a long and a short memory
        ("waited", "f8", (2, CLASSES, AGE_BINS)),  # in blocks times epochs
        ("ranks", "f8", (SHADOWS, CLASSES, AGE_BINS)),  # the lowest goes first
        ("kept", "f4", (CLASSES, HORIZON, SHADOWS)),  # the share of each cohort
        ("new_hits", "f8", SHADOWS),  # since the leader was chosen
        ("hits", "f8", SHADOWS),  # of late
        ("variance", "f8", SHADOWS),  # of their difference from PACED's
        ("cost_of_care", "f8"),  # the hits that CAREFUL had fewer than the leader, of late
        ("leader", "i8"),
        ("density", "f8", (CLASSES, AGE_BINS)),  # the ranks that the pool follows
        ("worth", "f8", (CLASSES, AGE_BINS)),  # the same, without the care of the newest
        ("held", "f8", (SHADOWS, AGE_BINS, CLASSES)),  # scratch, as is the next
        ("scratch", "f8", (7, AGE_BINS)),
        ("evicted_ages", "i8", SECONDS_BINS),
        ("evicted_seconds", "f8"),
        ("declined", "i8"),  # blocks
        ("finished", "i8", (MAX_IDS, 2)),  # by space: how full the latest finished block was; when
        ("chained", "u1", MAX_IDS),  # by space: whether a block is useless without its parent
    ]
)
QUEUES = CLASSES * HORIZON + 4


class Policy(NamedTuple):
    """Every array of the policy, as one argument for compiled code."""

    state: np.ndarray  # STATE [account]
    rows: np.ndarray  # ROW [block], then the head of each account's queues
    ghosts: np.ndarray  # uint32 [bucket, way]
    expected: np.ndarray  # uint64 [place, 6]: a packed key and a note
    places: np.ndarray  # uint16 [hash]: a place in `expected`


def new_policy(blocks: int, ghosts_per_block: float = GHOSTS_PER_BLOCK) -> Policy:
    """The tables for so many rows. Zeroed memory costs nothing until it is touched."""
    policy = Policy(
        np.zeros(ACCOUNTS, STATE),
        np.zeros(blocks + ACCOUNTS * QUEUES, ROW),
        np.zeros((blocks * GHOSTS_PER_BLOCK // GHOST_WAYS + 1, GHOST_WAYS), np.uint32),
        np.zeros((EXPECTED_KEYS, 6), np.uint64),
        np.zeros(8 * EXPECTED_KEYS, np.uint16),
    )
    policy.state["ghosts_per_block"][0] = ghosts_per_block
    return policy


def open_account(policy: Policy, number: int) -> None:
    """Give an account its empty queues."""
    state, first = policy.state[number], len(policy.rows) - (ACCOUNTS - number) * QUEUES
    heads = policy.rows[first : first + QUEUES]
    heads["older"] = heads["newer"] = np.arange(first, first + QUEUES)
    state["heads"], state["now"] = first, time.monotonic_ns()
    state["kept"][:, 0] = 1
    state["ghosts_per_block"] = policy.state["ghosts_per_block"][0]


@compiled
def age_of(state: np.record, row: np.record) -> int:
    """The epochs since a block's last touch."""
    return min((state.epoch - i64(row.epoch)) & 0xFFFF, HORIZON - 1)
