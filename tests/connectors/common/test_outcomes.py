import random
from collections import Counter

import pytest

from kvd.connectors.common.leases import LeaseAnswer
from kvd.connectors.common.outcomes import outcomes
from kvd.protocol.hits import Explanation


def answer(blocks, tiers=b"", lost=0, cause=""):
    return LeaseAnswer(0, blocks, explanation=Explanation(tiers, lost, cause))


def flat(answers, **request):
    tokens = outcomes(answers, 10, **{"local": 0, "asked": 50} | request)
    return {name or kind: count for (kind, name), count in tokens.items()}


@pytest.mark.parametrize(
    ("answers", "request_", "expected"),
    [
        ([answer(5)], {"local": 50, "hit": 50}, {}),
        ([answer(5)], {"local": 60, "hit": 60}, {}),
        ([answer(5)], {"local": 12, "hit": 12}, {"bypassed": 38}),
        ([answer(2)], {"hit": 20, "failed": True}, {"failed": 20, "never_stored": 30}),
        ([answer(0, lost=3, cause="evicted")], {"local": 40, "hit": 40}, {"never_stored": 10}),
        ([answer(0, lost=3, cause="a new one")], {"hit": 0}, {"unknown": 30, "never_stored": 20}),
        ([answer(1), answer(4)], {"hit": 10}, {"pool": 10, "incomplete": 30, "never_stored": 10}),
        ([answer(5, b"\0\1\0\0\0"), answer(5, b"\2\0\0\0\0")], {"hit": 50},
         {"peer": 10, "disk": 10, "pool": 30}),
        ([answer(4), LeaseAnswer(0, None)], {"hit": 0}, {"daemon_away": 50}),
        ([LeaseAnswer(0, 5)], {"hit": 47, "asked": 47, "handoff": True}, {"handoff": 47}),
        ([LeaseAnswer(0, 2)], {"hit": 20, "handoff": True}, {"handoff": 20, "failed": 30}),
        ([LeaseAnswer(0, 5)], {"hit": 50}, {"unknown": 50}),
    ],
)  # fmt: skip
def test_cases(answers, request_, expected):
    assert flat(answers, **request_) == expected


def test_each_token_counts_once_as_its_block_says():
    dice = random.Random(0)
    for _ in range(300):
        tiers = bytes(dice.choices(range(3), k=dice.randint(0, 5)))
        lost, local = dice.randint(0, 5 - len(tiers)), dice.randint(0, 55)
        fates = [("pool", "disk", "peer")[tier] for tier in tiers]
        fates += ["evicted"] * lost + ["never_stored"] * 5
        told = answer(len(tiers), tiers, lost, "evicted")
        expected = Counter(fates[token // 10] for token in range(local, 50))
        assert flat([told], local=local, hit=10 * len(tiers)) == expected
