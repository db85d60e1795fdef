"""Prefill hands a prompt's KV to decode, which computes one token of it."""

from functools import partial

import pytest

from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.daemons import wait_until

PREFILL = {"count": 1, "params": {"do_remote_decode": True, "do_remote_prefill": False}}


@pytest.fixture(scope="module")
def pair(start_engine, daemon):
    with (
        start_engine(
            kvd_config(daemon.socket, "kv_producer"), block_size=32, max_num_batched_tokens=200
        ) as prefill,
        start_engine(kvd_config(daemon.socket, "kv_consumer")) as decode,
    ):
        yield prefill, decode


def decoded(decode, tokens, params):
    """Decode's tokens, and how many it loaded. Its `num_cached_tokens` may be prefill's."""
    before = decode.metric("external_prefix_cache_hits")
    result = decode.run(tokens, params=params)
    return result.tokens, decode.metric("external_prefix_cache_hits") - before


def check_handoff(prefill, decode, prompt, lengths, expected=greedy):
    for length in lengths:
        tokens = prompt(length)
        params = prefill.run(tokens, **PREFILL).params
        assert prefill.used_pages() == 0  # and decode has not begun
        assert decoded(decode, tokens, params) == (expected(tokens), length - 1)
    tokens = prompt()
    answer, loaded = decoded(decode, tokens, prefill.run_spoilt(tokens, **PREFILL).params)
    assert loaded == len(tokens) - 1
    assert answer != expected(tokens)


def test_every_length(pair, daemon, prompt):
    check_handoff(*pair, prompt, [1, 2, 100, 128, 129, 130, 401, 600])
    wait_until(lambda: not daemon.status().leases, "decode to end the leases")


def test_a_hand_off_of_a_new_prompt_is_no_hit(pair, prompt):
    (prefill, decode), tokens = pair, prompt(600)
    with prefill.counting(never_stored=512), decode.counting(handoff=599):
        decode.run(tokens, params=prefill.run(tokens, **PREFILL).params)


@pytest.mark.parametrize(
    ("family", "args"),
    [
        ("mla", {}),
        ("window", {"block_size": 32, "max_num_batched_tokens": 200}),
        ("mamba", {"enable_prefix_caching": False}),
        ("mamba", {"enable_prefix_caching": True}),
    ],
    ids=str,
)
def test_other_families(start_engine, daemon, prompt, family, args):
    with (
        start_engine(kvd_config(daemon.socket, "kv_producer"), family, **args) as prefill,
        start_engine(kvd_config(daemon.socket, "kv_consumer"), family, **args) as decode,
    ):
        expected = partial(greedy, family=family)
        check_handoff(prefill, decode, prompt, [50, 257, 390, 600], expected)


def test_prefill_starts_from_the_cache(pair, plain, prompt):
    (prefill, decode), tokens = pair, prompt()
    plain.run(tokens[:300])
    result = prefill.run(tokens, **PREFILL)
    assert result.loaded == 256
    assert decoded(decode, tokens, result.params) == (greedy(tokens), 599)


def test_a_spent_ticket_falls_back_to_the_cache(pair, daemon, prompt):
    (prefill, decode), tokens = pair, prompt()
    params = prefill.run(tokens, **PREFILL).params
    for _ in range(2):
        assert decoded(decode, tokens, params) == (greedy(tokens), 599)
        wait_until(lambda: not daemon.status().leases)
    daemon.clear()
    assert decoded(decode, tokens, params) == (greedy(tokens), 0)


def test_a_ticket_for_another_prompt_loads_nothing_of_it(pair, prompt):
    (prefill, decode), tokens = pair, prompt()
    params = prefill.run(prompt(), **PREFILL).params
    assert decoded(decode, tokens, params) == (greedy(tokens), 0)


@pytest.mark.parametrize(
    "change",
    [{"tickets": ["nonsense"]}, {"tickets": "x"}, {"tickets": [3]}, {"began": None}, {"model": ""}],
    ids=str,
)
def test_bad_parameters_cost_no_more_than_a_miss(pair, prompt, change):
    (prefill, decode), tokens = pair, prompt()
    params = prefill.run(tokens, **PREFILL).params
    for given in params["kvd"] | change, "text", []:
        assert decoded(decode, tokens, params | {"kvd": given})[0] == greedy(tokens)


def test_resets(start_engine, daemon, prompt):
    def reset(driver):
        assert driver.llm.reset_prefix_cache(reset_connector=True)

    with (
        start_engine(kvd_config(daemon.socket, "kv_producer")) as prefill,
        start_engine(kvd_config(daemon.socket, "kv_consumer")) as decode,
    ):
        tokens = prompt()
        stale = prefill.run_spoilt(tokens, **PREFILL).params
        prefill.call(reset)
        decode.call(reset)
        assert decoded(decode, tokens, stale) == (greedy(tokens), 0)
        check_handoff(prefill, decode, prompt, [600])
