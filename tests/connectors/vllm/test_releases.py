"""The proof for the shared name: real engines of two vLLM releases, on one daemon.

What each stores is compared with transformers' own cache, which is KV format 1.
"""

from functools import partial

import pytest

from kvd.connectors.common import families
from kvd.connectors.vllm.identity.release import TESTED
from tests import released
from tests.connectors.format import FAMILIES, computed, error, specified_model, stored
from tests.connectors.vllm import models
from tests.connectors.vllm.engines import PreviousRelease, kvd_config
from tests.connectors.vllm.scheduler.test_handoff import check_handoff
from tests.connectors.vllm.test_gate import check, write


@pytest.fixture(scope="module")
def start_previous(weights, tmp_path_factory):
    with PreviousRelease() as release:
        yield lambda connector, family, **args: release.engine(
            weights(family), connector, tmp_path_factory.mktemp("engine") / "log", **args
        )


def test_all_that_is_listed_is_tried():
    built = [models.build(family) for family in FAMILIES]
    assert {type(model).__name__ for model in built} == set(families.MODEL_TYPES)
    assert {m.config.rope_parameters["rope_type"] for m in built} == set(families.ROPE_TYPES)


@pytest.mark.parametrize("family", FAMILIES)
def test_releases_share(start_engine, start_previous, weights, daemon, prompt, family):
    connector, expected = kvd_config(daemon.socket), partial(models.greedy, family=family)
    specified, tokens = specified_model(weights(family), "float32"), prompt()
    with start_previous(connector, family) as old, start_engine(connector, family) as new:
        assert {old.releases()[0], new.releases()[0]} == TESTED
        for writer, reader in (old, new), (new, old):
            assert writer.run(tokens).loaded == 0
            assert error(stored(daemon, specified, tokens), computed(family, tokens)) < 1e-3
            check(reader, *write(writer, prompt, expected), expected)
            check_handoff(writer, reader, prompt, [200], expected)
            assert "kvd: the model has its shared name" in writer.log.read_text()


def test_releases_agree_in_bfloat16(start_engine, start_previous, weights, daemon, prompt):
    """Rounding may change greedy tokens here, so only the blocks are compared."""
    args = {"connector": kvd_config(daemon.socket), "family": "llama3", "dtype": "bfloat16"}
    specified, tokens = specified_model(weights("llama3"), "bfloat16"), prompt()
    with start_previous(**args) as old, start_engine(**args) as new:
        for writer, reader in (old, new), (new, old):
            assert (writer.run(tokens).loaded, reader.run(tokens).loaded) == (0, 512)
            found, expected = stored(daemon, specified, tokens), computed("llama3", tokens)
            assert error(found[:1], expected[:1]) < 0.02
            assert error(found, expected) < 0.15


def test_the_released_connector_keeps_its_own_blocks(start_engine, daemon, plain, prompt):
    with start_engine(kvd_config(daemon.socket), tree=released.tree()) as old:
        assert old.releases()[1] == released.tree()
        good, spoilt = write(old, prompt)
        assert plain.run(spoilt)[:2] == (models.greedy(spoilt), 0)
        check(old, good, spoilt)
