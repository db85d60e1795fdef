"""Faults under a live engine. `forget` waits for all copies, and SGLang then looks for leaks."""

import asyncio
import os
import signal

import pytest

from tests.connectors.crowds import crowd
from tests.connectors.vllm.models import greedy
from tests.daemons import Daemon, wait_until


def faults_in(folder):
    """Lets a test harm the last rank's next load, by a file that names the harm."""

    def prepare():
        import torch.distributed as dist

        import kvd

        get = kvd.Cache.get

        def harmed(cache, keys, pages):
            if dist.get_rank() == dist.get_world_size() - 1 and (folder / "fault").exists():
                harm, pid = (folder / "fault").read_text().split()
                (folder / "fault").unlink()
                if harm == "miss":
                    keys = [*keys[:-1], b"absent"]
                else:
                    os.kill(int(pid), signal.Signals[harm])
            return get(cache, keys, pages)

        kvd.Cache.get = harmed

    return prepare


@pytest.fixture(scope="module")
def own_daemon():
    with Daemon(pool_size="128MiB") as daemon:
        yield daemon


@pytest.fixture(scope="module", params=[{}, {"pp_size": 2}], ids=["one rank", "two ranks"])
def engine(start_engine, own_daemon, request):
    settings, prepare = {"socket": own_daemon.socket, "timeout": 3}, faults_in(own_daemon.folder)
    args = {"max_total_tokens": 1536, "sleep_on_idle": not request.param} | request.param
    with start_engine(settings=settings, prepare=prepare, **args) as running:
        yield running


def harm_next_load(daemon, harm):
    (daemon.folder / "fault").write_text(f"{harm} {daemon.process.pid}")


def saved(engine, prompt, length=600):
    """A prompt that the engine hits on. After a fault, that may take a few tries: all are right."""
    tokens = prompt(length)
    expected = greedy(tokens)

    def hits():
        result = engine.run(tokens)
        assert result.tokens == expected
        return result.loaded == result.cached == length // 128 * 128

    wait_until(hits, "a hit")
    return tokens


def run_harmed(engine, daemon, harm, tokens):
    """Tries again if no load started, as when a busy machine makes the daemon look silent."""
    harm_next_load(daemon, harm)

    def run():
        engine.forget()
        result = engine.run_warm(tokens, count=2)
        return not (daemon.folder / "fault").exists() and result

    return wait_until(run, "a load")


@pytest.mark.parametrize("harm", ["miss", "SIGKILL"])
def test_a_failed_load_is_computed(engine, own_daemon, prompt, harm):
    tokens = saved(engine, prompt)
    assert run_harmed(engine, own_daemon, harm, tokens) == (greedy(tokens, 2), 0, 0)
    if harm == "SIGKILL":
        assert engine.run(tokens) == (greedy(tokens), 0, 0)
        own_daemon.restart()
    saved(engine, prompt)


def test_a_daemon_that_pauses_in_a_load_spoils_nothing_when_it_wakes(engine, own_daemon, prompt):
    tokens, other = saved(engine, prompt, 1200), prompt(1300)  # each takes most of the pool
    try:
        assert run_harmed(engine, own_daemon, "SIGSTOP", tokens) == (greedy(tokens, 2), 0, 0)
        engine.forget()  # the daemon's slots must outlast this
        assert engine.run_warm(other, count=2) == (greedy(other, 2), 0, 0)
    finally:
        own_daemon.resume()
    short = prompt(9)  # a new one for each try would evict `other` in the end
    wait_until(lambda: engine.run_warm(short, count=1) and own_daemon.status().workers)
    assert engine.run_warm(other, count=2) == (greedy(other, 2), 0, 1299)
    assert engine.run(other, count=2).tokens == greedy(other, 2)


def test_a_paused_daemon_gives_up_the_slots_of_saves(engine, own_daemon, prompt):
    saved(engine, prompt)
    prompts = [prompt(1000) for _ in range(2)]  # the second needs the slots of the first
    own_daemon.pause()
    try:
        results = [engine.run_warm(tokens, count=2) for tokens in prompts]
    finally:
        own_daemon.resume()
    assert [result.tokens for result in results] == [greedy(tokens, 2) for tokens in prompts]
    saved(engine, prompt)
    assert engine.run(prompts[0], count=2) == (greedy(prompts[0], 2), 0, 0)


def test_an_abort_during_a_load(engine, own_daemon, prompt):
    tokens, fault = saved(engine, prompt), own_daemon.folder / "fault"
    harm_next_load(own_daemon, "SIGSTOP")

    def abort(driver):
        async def once_it_loads():
            while fault.exists():
                await asyncio.sleep(0.01)
            driver.engine.tokenizer_manager.abort_request("doomed")

        return driver.wait(driver.generate(tokens, 900, rid="doomed"), once_it_loads())[0]

    try:
        assert len(engine.call(abort).tokens) < 900
    finally:
        own_daemon.resume()
    saved(engine, prompt)
    assert engine.run(tokens) == (greedy(tokens), 512, 512)


def test_a_paused_daemon_fails_no_update_of_weights(engine, own_daemon, weights, prompt):
    """It is the last test of its engine, whose keys it changes."""
    saved(engine, prompt)
    own_daemon.pause()
    try:
        engine.run_warm(tokens := prompt(), count=1)
        engine.update(weights("gqa"), flush=True)
        assert engine.run_warm(tokens) == (greedy(tokens), 0, 0)
    finally:
        own_daemon.resume()
    saved(engine, prompt)


def test_a_declined_tail_is_saved_when_its_prompt_comes_again(engine, own_daemon, prompt):
    own_daemon.clear()
    crowd(own_daemon)
    try:
        saved(engine, prompt, 200)  # so that the pool knows the size of the engine's blocks
        before = own_daemon.metric("kvd_declined_blocks_total")
        saved(engine, prompt, 1400)
        assert own_daemon.metric("kvd_declined_blocks_total") > before
    finally:
        own_daemon.clear()


def test_a_small_pool_with_retractions(start_engine, prompt):
    def retract_often():
        from sglang.srt.managers import scheduler

        scheduler.TEST_RETRACT, scheduler.TEST_RETRACT_INTERVAL = True, 5

    prompts = [prompt(250 + 40 * number) for number in range(6)]
    expected = [greedy(tokens, 12) for tokens in prompts]
    with start_engine(prepare=retract_often, max_total_tokens=1200, page_size=4) as engine:
        for _ in range(2):
            results = engine.run_all(prompts, count=12)
            assert [result.tokens for result in results] == expected
            engine.forget()
        # Only three fit at once, and no load may evict the one before it.
        assert sum(result.loaded > 0 for result in results) > 3
        assert "#retracted_reqs" in engine.log.read_text()
