"""The proof that SGLang may take the shared name: it and vLLM, both real, on one daemon."""

import pytest
import sglang

from kvd.connectors.sglang.identity.model_name import TESTED
from tests.connectors.format import FAMILIES, computed, error, specified_model, stored
from tests.connectors.sglang.vllm_side import Vllm
from tests.connectors.vllm.models import greedy


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    side = Vllm(tmp_path_factory.mktemp("vllm"))
    yield side
    side.close()


def check_both_ways(one, other, prompt, family, **fields):
    for writer, reader in (one, other), (other, one):
        tokens = prompt()
        assert writer.run(tokens, **fields)[1] == 0
        assert reader.run(tokens, **fields)[:2] == (greedy(tokens, family=family), 512)


@pytest.mark.parametrize("family", FAMILIES)
def test_engines_share_by_default(start_engine, vllm, weights, daemon, prompt, family):
    assert {sglang.__version__} == TESTED
    specified, tokens = specified_model(weights(family), "float32"), prompt()
    vllm.start(weights(family), daemon.socket)
    with start_engine(family, tp_size=3 if family == "qwen2" else 1) as engine:
        blocks = []
        for writer in engine, vllm:
            assert writer.run(tokens)[1] == 0
            blocks.append(stored(daemon, specified, tokens))
        assert error(blocks[0], computed(family, tokens)) < 1e-3
        assert error(*blocks) < 1e-3
        check_both_ways(engine, vllm, prompt, family)
        check_both_ways(engine, vllm, prompt, family, cache_salt="café")
        assert "kvd: the model has its shared name" in engine.log.read_text()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_engines_agree_in_16_bits(start_engine, vllm, weights, daemon, prompt, dtype):
    """Rounding may change greedy tokens here, so only the blocks are compared."""
    specified, tokens = specified_model(weights("llama3"), dtype), prompt()
    vllm.start(weights("llama3"), daemon.socket, dtype=dtype)
    with start_engine("llama3", dtype=dtype) as engine:
        for writer, reader in (engine, vllm), (vllm, engine):
            assert (writer.run(tokens)[1], reader.run(tokens)[1]) == (0, 512)
            found, expected = stored(daemon, specified, tokens), computed("llama3", tokens)
            assert error(found[:1], expected[:1]) < 0.02
            assert error(found, expected) < 0.15


def test_others_share_only_if_asked(start_engine, vllm, weights, daemon, prompt):
    asked = {"share_across_engines": True}
    vllm.start(weights("window"), daemon.socket, asked)
    with start_engine("window") as apart, start_engine("window", asked) as joined:
        check_both_ways(joined, vllm, prompt, "window")
        vllm.run(tokens := prompt())
        assert apart.run(tokens).loaded == 0
        assert "shares blocks only within SGLang" in apart.log.read_text()
        assert "leaves out the engine" in joined.log.read_text()
