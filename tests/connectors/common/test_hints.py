"""What the log says of hints that are ignored."""

from collections import Counter
from types import SimpleNamespace

import pytest

from kvd.connectors.common.hints import Hints


def action(**changes):
    fields = {"action_id": "1", "action_type": "cpu.retain", "action_version": "1.0"}
    return SimpleNamespace(**fields | {"payload": {"lease_id": "a"}} | changes)


def envelope(*actions, version="0.1"):
    return SimpleNamespace(protocol_version=version, message_id="m", actions=actions)


CAUSES = {
    "KvHintsEnvelope": {"actions": []},
    "protocol_version": envelope(action(), version="1.0"),
    "action_type": envelope(action(action_type="cpu.pin")),
    "action_version": envelope(action(action_version="0.1")),
    "action_id must": envelope(action(action_id=1)),
    "own action_id": envelope(action(), action()),
    "payload must": envelope(action(payload=None)),
    "lease_id": envelope(action(payload={"id": "a"})),
    "ttl_s": envelope(action(payload={"lease_id": "a", "ttl_s": "60"})),
    "at most 64": envelope(*(action(action_id=str(n)) for n in range(65))),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_cause_is_logged_once_and_counted_each_time(cause, caplog):
    counts = Counter()
    hints = Hints([].append, counts)
    for request in range(3):
        hints.arrive(request, CAUSES[cause])
    (message,) = caplog.messages
    assert cause in message
    assert counts["ignored_hints"] == 3
