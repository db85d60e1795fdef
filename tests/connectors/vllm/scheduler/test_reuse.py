"""What is saved and loaded, as vLLM's scheduler chunks, preempts and shares pages."""

import pytest
import torch

from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.daemons import wait_until


@pytest.mark.parametrize(("length", "loaded"), [(1, 0), (128, 0), (129, 128), (256, 128)])
def test_at_least_one_token_is_left_to_compute(plain, prompt, length, loaded):
    tokens = prompt(length)
    plain.run(tokens)
    assert plain.run(tokens)[:2] == (greedy(tokens), loaded)


def test_a_longer_prompt_loads_the_shared_part(plain, prompt):
    first = prompt(600)
    second = first[:400] + prompt(300)
    plain.run(first)
    assert plain.run(second)[:2] == (greedy(second), 384)
    assert plain.run(second)[:2] == (greedy(second), 640)


def test_the_next_turn_loads_the_generated_tokens_too(plain, prompt):
    question = prompt(240)
    conversation = question + plain.run(question, count=30).tokens + prompt(20)
    assert plain.run(conversation)[:2] == (greedy(conversation), 256)


def test_only_what_kvd_has_spared_the_engine_counts_as_a_hit(plain, daemon, prompt):
    chat = prompt(300)
    with plain.counting(never_stored=256):
        plain.run(chat)
    with plain.counting(never_stored=256):  # vLLM's own cache has the earlier turns
        chat += prompt(300)
        assert plain.run_warm(chat).loaded == 256
        assert plain.run_warm(chat).loaded == 512
    plain.run(chat[:140])
    with plain.counting(pool=384, never_stored=128):
        assert plain.run_warm(chat + prompt(100)).loaded == 512

    def reported():
        name = plain.stored_model().name
        return [one for one in daemon.status().described if one.model == name and one.tokens.hit]

    wait_until(reported, "the engine's report")


def test_chunked_prefill_saves_only_computed_tokens(small_pages, plain, prompt):
    def two_chunks_then_abort(driver, tokens):
        name = driver.add(tokens)
        (request,) = driver.scheduler.requests.values()
        driver.step_until(lambda: request.num_computed_tokens == 400)
        driver.engine.abort_request([name])
        driver.settle()

    tokens = prompt(900)
    small_pages.call(two_chunks_then_abort, tokens)
    assert plain.run(tokens)[:2] == (greedy(tokens), 384)


def test_a_load_leaves_alone_the_pages_that_the_engine_shares(small_pages, plain, prompt):
    """The engine has 2 of a key's 4 pages. kvd's copy of them is spoilt, so a write would show."""

    def load_after_local_hit(driver, tokens):
        def local_pages():
            pool = driver.scheduler.kv_cache_manager.block_pool
            (cache, *_) = driver.llm.collective_rpc(lambda worker: worker.model_runner.kv_caches)[0]
            return {b.block_id: cache[b.block_id].clone() for b in pool.blocks if b.block_hash}

        driver.run(tokens[:70], count=1)
        before = local_pages()
        (result,) = driver.results(driver.add(tokens))
        driver.settle()
        after = local_pages()
        return result, [torch.equal(after[number], page) for number, page in before.items()]

    spoilt, good = prompt(), prompt()
    plain.run_spoilt(spoilt)
    plain.run(good)
    result, unchanged = small_pages.call(load_after_local_hit, spoilt)
    assert (result.loaded, unchanged) == (512, [True, True])
    result, _ = small_pages.call(load_after_local_hit, good)
    assert result[:2] == (greedy(good), 512)
    assert small_pages.used_pages() == 0


def test_a_hit_is_leased_from_its_lookup_until_its_load_ends(plain, daemon, prompt):
    def leased():
        return daemon.status().pool.leased_bytes

    tokens = prompt()
    plain.run(tokens)
    plain.forget()
    wait_until(lambda: leased() == 0)
    name = plain.add(tokens)
    assert wait_until(leased, "the lease") == 512 * 4 * 2 * 3 * 64 * 4
    assert plain.results(name)[0][:2] == (greedy(tokens), 512)
    wait_until(lambda: leased() == 0, "the lease's end")


def test_more_requests_than_are_looked_up_ahead_all_hit(plain, prompt):
    def run_all(driver, prompts):
        driver.forget()
        results = driver.results(*(driver.add(tokens, count=1) for tokens in prompts))
        driver.settle()
        return results

    prompts = [prompt(130) for _ in range(80)]
    cold, warm = plain.call(run_all, prompts), plain.call(run_all, prompts)
    assert [(result.tokens, 128) for result in cold] == [result[:2] for result in warm]


def test_newcomers_do_not_pass_a_long_queue(plain, prompt):
    def keep_arriving(driver, prompts):
        names = [driver.add(tokens, count=1) for tokens in prompts[:80]]
        for tokens in prompts[80:]:
            driver.step()
            names.append(driver.add(tokens, count=1))
        driver.step_until(lambda: len(driver.finished) == len(names))
        order = [names.index(name) for name in driver.finished]
        driver.results(*names)
        return order

    order = plain.call(keep_arriving, [prompt(4) for _ in range(110)])
    assert max(abs(place - arrival) for place, arrival in enumerate(order)) < 8  # one batch


def test_preempted_requests_resume_from_kvd(start_engine, daemon, plain, prompt):
    def run_all(driver, prompts):
        results = driver.results(*(driver.add(tokens, count=90) for tokens in prompts))
        driver.settle()
        return [result.tokens for result in results]

    prompts = [prompt(310) for _ in range(3)]
    answers = [greedy(tokens, 90) for tokens in prompts]
    tight = {"block_size": 32, "num_gpu_blocks_override": 32, "max_model_len": 512}
    with start_engine(kvd_config(daemon.socket), enable_prefix_caching=False, **tight) as engine:
        assert engine.call(run_all, prompts) == answers
        assert engine.metric("num_preemptions") > 0
        assert engine.metric("kvd_loaded_tokens") > 0
        assert engine.used_pages() == 0
    for tokens, answer in zip(prompts, answers, strict=True):
        assert plain.run(tokens + answer)[:2] == (greedy(tokens + answer), 384)


def test_a_window_that_drops_pages_inside_a_key(start_engine, daemon, prompt):
    """The window of 160 tokens starts in the middle of a key, at any hit."""
    config = kvd_config(daemon.socket)
    with (
        start_engine(config, "window", block_size=32, max_num_batched_tokens=200) as chunked,
        start_engine(config, "window", pipeline_parallel_size=2) as staged,
    ):
        tokens = prompt(700)
        chunked.run(tokens)
        for engine in chunked, staged:
            for length, loaded in (700, 640), (300, 256):
                expected = greedy(tokens[:length], family="window")
                assert engine.run(tokens[:length])[:2] == (expected, loaded)
            assert engine.used_pages() == 0
