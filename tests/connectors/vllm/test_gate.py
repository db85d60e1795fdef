"""The gate: the same greedy tokens with kvd as without, from KV that was really loaded."""

from functools import partial

import pytest

from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.connectors.vllm.models import greedy


def write(engine, prompt, expected=greedy):
    """Saves one prompt as it should be, and another with wrong KV."""
    good, spoilt = prompt(), prompt()
    assert engine.run(good)[:2] == (expected(good), 0)
    engine.run_spoilt(spoilt)
    return good, spoilt


def check(engine, good, spoilt, expected=greedy):
    before = engine.metric("kvd_loaded_tokens")
    assert engine.run(good)[:2] == (expected(good), 512)
    assert engine.metric("kvd_loaded_tokens") == before + 512
    # Were the KV not used, this would pass for any connector.
    tokens, loaded, _ = engine.run(spoilt)
    assert loaded == 512
    assert tokens != expected(spoilt)
    assert engine.used_pages() == 0


def test_the_same_engine(plain, prompt):
    check(plain, *write(plain, prompt))


def test_the_daemon_maps_a_cpu_engines_pages(plain, prompt):
    plain.run(prompt())
    assert "kvd: attached (shared)" in plain.log.read_text()


def test_after_a_restart(start_engine, daemon, prompt):
    with start_engine(kvd_config(daemon.socket)) as engine:
        prompts = write(engine, prompt)
    with start_engine(kvd_config(daemon.socket)) as engine:
        check(engine, *prompts)


@pytest.mark.parametrize(
    "split",
    [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}, {"block_size": 32}],
    ids=str,
)
def test_another_split_and_back(start_engine, daemon, plain, prompt, split):
    with start_engine(kvd_config(daemon.socket), **split) as other:
        check(other, *write(plain, prompt))
        check(plain, *write(other, prompt))


def test_under_multi_connector(start_engine, daemon, plain, prompt, tmp_path):
    sibling = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    config = multi_config(kvd_config(daemon.socket), sibling, policy="fail")
    with start_engine(config) as nested:
        check(nested, *write(plain, prompt))
        check(plain, *write(nested, prompt))
        assert 'Set "kv_load_failure_policy": "recompute"' in nested.log.read_text()


@pytest.mark.parametrize("family", ["mla", "window", "mamba"])
def test_other_families(start_engine, daemon, prompt, family):
    expected = partial(greedy, family=family)
    with start_engine(kvd_config(daemon.socket), family) as engine:
        check(engine, *write(engine, prompt, expected), expected)
