"""`cpu.retain` and `cpu.release`, on vLLM's real scheduler. Its own parser is the oracle."""

import itertools
import math
import random
from collections import Counter

import pytest
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

from kvd.connectors.common.hints import Hints
from tests.connectors.vllm.routers.listener import flood, half
from tests.connectors.vllm.simulator import text
from tests.daemons import wait_until

BLOCK_BYTES = 64 * 4 * 2 * 3 * 64 * 4
_ids = itertools.count()


def action(kind, version="1.0", **payload):
    return KvHintAction(str(next(_ids)), kind, version, payload)


def retain(lease_id, **payload):
    return action("cpu.retain", lease_id=lease_id, **payload)


def release(lease_id):
    return action("cpu.release", lease_id=lease_id)


def envelope(*actions):
    return KvHintsEnvelope("0.1", str(next(_ids)), list(actions))


def on(node, function):
    """Runs a function of the `Server`, and returns once the daemon has had its hints."""

    def run(driver):
        result = function(driver.server)
        driver.server.settle()
        half(driver)._fanout._own._calls.submit(bool).result()
        return result

    return node.engine.call(run)


def serve(node, tokens, hints=None, count=1):
    on(node, lambda server: server.finish(server.add(tokens, count, kv_hints=hints)))
    return node.last(tokens)


def retained(node):
    return node.daemon.metric("kvd_retained_bytes", tier="pool") / BLOCK_BYTES


def test_a_context_outlasts_other_traffic_until_it_is_released(node):
    kept = serve(node, text(250), envelope(retain("agent")), count=80)
    other = serve(node, text(330))
    serve(node, other.tokens)
    assert retained(node) == 5
    flood(node.daemon, spare=5 * BLOCK_BYTES)
    assert (node.lookup(kept), node.lookup(other)) == (320, 0)
    serve(node, text(5), envelope(release("agent")))
    assert retained(node) == 0


def test_the_next_turn_adds_to_a_retention_and_time_ends_one(node):
    first = text(130)
    serve(node, first, envelope(retain("long", ttl_s=1e9)))
    serve(node, first + text(64), envelope(retain("long", ttl_s=0.001)))
    serve(node, text(130), envelope(retain("short", ttl_s=0.01)))
    wait_until(lambda: node.daemon.metric("kvd_retentions") == 1)
    assert retained(node) == 3


def test_a_release_cancels_the_retain_of_a_running_request_but_not_of_its_own_message(node):
    def overlap(first, second):
        def run(server):
            server.finish(*(server.add(text(130), 3, kv_hints=hints) for hints in (first, second)))

        on(node, run)
        return retained(node)

    assert overlap(envelope(retain("a")), envelope(release("a"))) == 0
    samples = envelope(release("a"), retain("a"))
    assert overlap(samples, samples) == 4


@pytest.mark.parametrize(
    ("hints", "followed", "ignored"),
    [
        (envelope(action("gpu.pin"), retain("a", ttl_s="1"), retain(""), release("none")), 1, 3),
        (KvHintsEnvelope("9", "m", [retain("a"), retain("b")]), 0, 2),
        (KvHintsEnvelope("0.1", "m", [None, KvHintAction(1, [], None, None)]), 0, 2),
        ({"actions": 3}, 0, 1),
        (envelope(*map(release, map(str, range(100)))), 64, 36),
    ],
    ids=["actions", "version", "types", "envelope", "too many"],
)
def test_a_bad_hint_is_ignored_and_counted(node, hints, followed, ignored):
    on(node, lambda server: server.counts.clear())
    serve(node, text(130), hints)
    counts = on(node, lambda server: server.counts)
    assert (counts["hints"], counts["ignored_hints"], retained(node)) == (followed, ignored, 0)


def test_hints_are_read_as_vllm_reads_them():
    dice = random.Random(0)
    choices = (
        list("abcdef"),
        ["cpu.retain", "cpu.retain", "cpu.release", "cpu.pin", "kv.fetch"],
        ["1", "1.0", "1.7", "2.0", "", "11"],
    )
    ids = ["a", "a", "b", "b", "x" * 256, "x" * 257, "", 7, None]
    times = [None, 1, 2.5, 3600, 3601, 10**400, 0, -1, True, "5", math.inf, math.nan]
    for _ in range(3000):
        payloads = [{"lease_id": dice.choice(ids), "ttl_s": dice.choice(times)} for _ in range(5)]
        message = envelope(*(KvHintAction(*map(dice.choice, choices), one) for one in payloads))
        calls = []
        hints = Hints(calls.append, Counter())
        hints.arrive("request", message)
        releases = [call.lease_id for call in calls]
        hints.finish("request", [])
        retains = {call.lease_id: call.ttl for call in calls[len(releases) :]}
        assert (releases, retains) == parse_cpu_actions(message)
