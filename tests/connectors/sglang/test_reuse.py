"""Hits in real engines. transformers gives the tokens that they must arrive at."""

from functools import partial

import pytest

from tests.connectors.sglang import cpu_layers
from tests.connectors.vllm.models import greedy


def check_both_ways(one, other, prompt, expected=greedy, **fields):
    for writer, reader in (one, other), (other, one):
        tokens = prompt()
        assert writer.run(tokens, **fields) == (expected(tokens), 0, 0)
        assert reader.run(tokens, **fields) == (expected(tokens), 512, 512)


def test_a_hit_goes_straight_to_the_pool(plain, prompt):
    check_both_ways(plain, plain, prompt)
    assert "kvd: attached (shared)" in plain.log.read_text()


@pytest.mark.parametrize(("length", "loaded"), [(127, 0), (128, 127), (129, 128), (256, 255)])
def test_prompts_that_end_near_a_block(plain, prompt, length, loaded):
    tokens = prompt(length)
    plain.run(tokens, count=1)
    assert plain.run(tokens) == (greedy(tokens), loaded, loaded)


def test_a_load_goes_on_from_the_engines_own_prefix(plain, prompt):
    tokens = prompt()
    plain.run(tokens)
    plain.run_warm(tokens[:200], count=1)
    assert plain.run_warm(tokens) == (greedy(tokens), 312, 512)


def test_an_answer_is_saved_for_the_next_turn(plain, prompt):
    tokens = prompt(250)
    tokens += plain.run(tokens, count=12).tokens + prompt(20)
    assert plain.run(tokens) == (greedy(tokens), 256, 256)


def test_requests_with_one_prefix_load_it_once(plain, prompt):
    shared = prompt(768)
    plain.run(shared)
    prompts = [shared + prompt(9) for _ in range(8)]
    results = plain.run_all(prompts, count=2)
    assert [result.tokens for result in results] == [greedy(tokens, 2) for tokens in prompts]
    assert sum(result.loaded for result in results) == 768
    assert min(result.cached for result in results) == 768


@pytest.mark.parametrize(
    "args",
    [
        {"tp_size": 3, "page_size": 16, "chunked_prefill_size": 208},
        {"pp_size": 2, "page_size": 64, "sleep_on_idle": False},
    ],
    ids=["tp", "pp"],
)
def test_other_splits_and_pages_share(start_engine, plain, prompt, args):
    with start_engine(**args) as other:
        check_both_ways(plain, other, prompt)
        prompts = [prompt(300) for _ in range(6)]
        plain.run_all(prompts[::2], count=1)
        plain.forget()
        results = other.run_all(prompts, count=3)
        assert [result.tokens for result in results] == [greedy(tokens, 3) for tokens in prompts]
        assert [result.loaded for result in results] == [256, 0] * 3
        other.forget()


def test_data_parallel_attention(start_engine, prompt):
    with start_engine(
        "qwen3", tp_size=2, attn_dp_size=2, prepare=cpu_layers.data_parallel
    ) as engine:
        for writer, reader in (0, 1), (1, 0):
            tokens = prompt()
            expected = greedy(tokens, family="qwen3")
            assert engine.run(tokens, routed_dp_rank=writer) == (expected, 0, 0)
            assert engine.run(tokens, routed_dp_rank=reader) == (expected, 512, 512)


def test_latents(start_engine, prompt):
    with start_engine("mla") as one, start_engine("mla", tp_size=2, page_size=16) as other:
        check_both_ways(one, other, prompt, partial(greedy, family="mla"))
        assert "latent-1x1x576-float32" in one.log.read_text()


def test_sliding_windows(start_engine, prompt):
    expected = partial(greedy, family="window")
    chunked = {"tp_size": 3, "page_size": 16, "chunked_prefill_size": 208}
    with start_engine("window") as one, start_engine("window", **chunked) as other:
        check_both_ways(one, other, prompt, expected)
        assert "-w160" in one.log.read_text()
        for writer, reader in (one, other), (other, one):
            tokens = prompt(900)
            writer.run(tokens)
            branch = tokens[:400] + prompt(30)
            assert reader.run(branch) == (expected(branch), 384, 384)
            for own in 208, 800:  # the engine's own prefix ends before the window, and inside it
                reader.run_warm(tokens[:own], count=1)
                assert reader.run_warm(tokens) == (expected(tokens), 896 - own, 896)
                reader.forget()


def test_a_back_end_that_misreads_windows_is_refused(start_engine):
    with start_engine("window", prepare=None) as engine:
        with pytest.raises(RuntimeError):
            engine.forget()
        assert "add --disable-hybrid-swa-memory" in engine.log.read_text()


@pytest.mark.parametrize("strategy", ["no_buffer", "extra_buffer"])
def test_recurrent_state(start_engine, prompt, strategy):
    expected = partial(greedy, family="mamba")
    args = {"chunked_prefill_size": 256, "max_mamba_cache_size": 64}
    args |= {"mamba_radix_cache_strategy": strategy, "disable_overlap_schedule": True}
    args |= {"hybrid_cache_checkpoints_level": 3}  # a state after every chunk
    with start_engine("mamba", env={"SGLANG_MAMBA_CONV_DTYPE": "float32"}, **args) as engine:
        tokens = prompt(520)
        assert engine.run(tokens) == (expected(tokens), 0, 0)
        assert engine.run(tokens) == (expected(tokens), 512, 512)
        branch = tokens[:450] + prompt(30)  # the last state before it parts is at 256
        assert engine.run(branch) == (expected(branch), 256, 256)
        engine.run_warm(tokens[:100], count=1)
        result = engine.run_warm(tokens)
        assert (result.tokens, result.cached) == (expected(tokens), 512)
        assert 412 <= result.loaded < 512
        engine.forget()


@pytest.mark.parametrize(
    "split", [{"tp_size": 2}, {"pp_size": 2, "sleep_on_idle": False}], ids=["tp", "pp"]
)
def test_recurrent_state_on_two_ranks(start_engine, prompt, split):
    expected = partial(greedy, family="nemotron-sglang")
    args = {"chunked_prefill_size": 256, "max_mamba_cache_size": 64}
    args |= {"mamba_radix_cache_strategy": "no_buffer", "disable_overlap_schedule": True}
    args |= {"hybrid_cache_checkpoints_level": 3, "prepare": cpu_layers.mamba}
    args |= {"json_model_override_args": '{"mamba_n_groups": 2}'}  # SGLang's name for n_groups
    args |= {"env": {"SGLANG_MAMBA_CONV_DTYPE": "float32"}}
    with start_engine("nemotron-sglang", **args, **split) as engine:
        tokens = prompt(270)
        assert engine.run(tokens) == (expected(tokens), 0, 0)
        assert engine.run(tokens) == (expected(tokens), 256, 256)


def test_sliding_windows_under_pp(start_engine, prompt):
    staged = {"pp_size": 2, "page_size": 16, "sleep_on_idle": False}
    start = partial(start_engine, "exaone", prepare=cpu_layers.exaone)
    with start() as one, start(**staged) as other:
        check_both_ways(one, other, prompt, partial(greedy, family="exaone"))
        assert "-w160" in other.log.read_text()
