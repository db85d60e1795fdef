"""The words in which engines and the daemon speak of hits and misses. docs/hits.md has them all."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kvd.system.units import plain
from kvd.v1 import kvd_pb2 as pb

UNKNOWN = "unknown"  # as a tier or a cause: the other side is of another release
POOL, DISK, PEER = range(3)
TIERS = "pool", "disk", "peer", UNKNOWN
CAUSES = {
    "never_stored": "new prompts, or their blocks are on another node or under another model",
    "evicted": "they made room for others; enlarge the pool, or add a disk",
    "incomplete": "only some ranks or layers have saved them; see the engine's log",
    "no_room": "they are stored, but leases left no room for them; enlarge the pool",
    "bypassed": "the engine did not use kvd for them; its log says why",
    "daemon_away": "the daemon was down or stalled",
    "failed": "their pull or load failed; see the logs",
    UNKNOWN: "the daemon or the engine is of another release",
}
MAX_PARTS, MAX_TEXT = 128, 200

# What became of some tokens: ("hit", a tier), HANDED_OFF or ("missed", a cause).
Outcome = tuple[str, str]
Tokens = Counter[Outcome]
HANDED_OFF = "handoff", ""


class Explanation(NamedTuple):
    """The protocol's message of this name."""

    tiers: bytes
    lost: int
    cause: str


def tokens_message(tokens: Mapping[Outcome, int]) -> pb.Tokens:
    hit, missed = (
        {name: min(count, (1 << 64) - 1) for (of, name), count in tokens.items() if of == kind}
        for kind in ("hit", "missed")
    )
    handoff = min(tokens.get(HANDED_OFF, 0), (1 << 64) - 1)
    return pb.Tokens(hit=hit, missed=missed, handoff=handoff)


def tokens_from(message: pb.Tokens) -> Tokens:
    """Names become metrics' labels, so only known ones pass."""
    tokens = Counter({HANDED_OFF: message.handoff})
    for kind, counts, known in ("hit", message.hit, TIERS), ("missed", message.missed, CAUSES):
        for name, count in counts.items():
            tokens[kind, name if name in known else UNKNOWN] += count
    return +tokens


def near_match_text(match: pb.NearMatch) -> str:
    """One line on a stored model that another nearly matches."""
    differences = "; ".join(
        f"{one.part} is {one.own or 'not set'} here, and {one.stored or 'not set'} there"
        for one in match.differences
    )
    name = f"{match.title} ({match.model})" if match.title else match.model
    return plain(f"cannot use the {match.blocks:,} blocks of {name}: {differences}")
