"""Sorts the tokens that an engine's own cache lacked: loaded from which tier, or missed and why."""

from collections import Counter
from collections.abc import Sequence

from kvd.connectors.common.leases import LeaseAnswer
from kvd.protocol.hits import CAUSES, HANDED_OFF, TIERS, UNKNOWN, Tokens


def missed(cause: str, tokens: int) -> Tokens:
    return +Counter({("missed", cause): tokens})


def outcomes(
    answers: Sequence[LeaseAnswer],
    block_tokens: int,
    *,
    local: int,
    hit: int,
    asked: int,
    failed: bool = False,
    handoff: bool = False,
    earlier: Sequence[LeaseAnswer] = (),
) -> Tokens:
    """What became of a request's tokens from `local` to `asked`, given each node's answer.

    The engine had the first `local` itself, and has `hit` after its load, unless that `failed`.
    A `handoff` was pulled with tickets. `earlier` tries may have fetched some of the blocks.
    """
    hit = max(hit, local)
    if failed:
        tokens = missed("failed", hit - local)
    elif handoff:
        tokens = +Counter({HANDED_OFF: hit - local})
    else:
        tokens = loaded_by_tier([*answers, *earlier], block_tokens, local, hit)
    for cause, blocks in _causes(answers, handoff):
        end = asked if blocks is None else min(blocks * block_tokens, asked)
        if end > hit:
            tokens["missed", cause] += end - hit
            hit = end
    return tokens


def loaded_by_tier(answers: Sequence[LeaseAnswer], size: int, start: int, stop: int) -> Tokens:
    """The tiers of the tokens from `start` to `stop`. Among nodes, the farthest tier counts."""
    if stop <= start:
        return Counter()
    told = [answer.explanation.tiers for answer in answers if answer.explanation]
    if not told:
        return Counter({("hit", UNKNOWN): stop - start})
    first, end = start // size, -(-stop // size)
    rows = [tiers[first:end].ljust(end - first, b"\0") for tiers in told]
    tiers = rows[0] if len(rows) == 1 else bytes(map(max, *rows))
    counts = {tier: tiers.count(tier) * size for tier in set(tiers)}
    counts[tiers[0]] -= start - first * size
    counts[tiers[-1]] -= end * size - stop
    tokens: Tokens = Counter()
    for tier, count in counts.items():
        tokens["hit", TIERS[min(tier, len(TIERS) - 1)]] += count
    return tokens


def _causes(answers: Sequence[LeaseAnswer], handoff: bool) -> list[tuple[str, int | None]]:
    """Each cause in the order of the keys, and the key at which it ends."""
    if not answers or any(answer.blocks is None for answer in answers):
        return [("daemon_away", None)]
    counts = [answer.blocks or 0 for answer in answers]
    count = min(counts)
    causes: list[tuple[str, int | None]] = [("bypassed", count)]  # it was there for the taking
    if not (told := answers[counts.index(count)].explanation):
        return [*causes, ("failed" if handoff else UNKNOWN, None)]
    # A later daemon may name a cause for which the engine has no counter.
    causes.append((told.cause if told.cause in CAUSES else UNKNOWN, count + told.lost))
    # What one node of the engine has and another never had, only some ranks have saved.
    return [*causes, ("incomplete", max(counts)), ("never_stored", None)]
