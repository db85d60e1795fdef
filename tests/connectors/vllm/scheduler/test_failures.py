"""Whatever happens to the daemon, every request gets the right tokens, and hits resume."""

import pytest

from kvd.connectors.common.leases import PULL_LIMIT
from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.daemons import Daemon, wait_until

PAGES = 64


@pytest.fixture(scope="module")
def own_daemon():
    with Daemon(start=False) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def started_alone(start_engine, own_daemon):
    """It starts before its daemon has ever run, with vLLM's default policy for failed loads."""
    config = kvd_config(own_daemon.socket, timeout=2)
    args = {"block_size": 32, "num_gpu_blocks_override": PAGES + 1, "max_model_len": 1024}
    with start_engine(config, max_num_batched_tokens=256, **args) as engine:
        yield engine


@pytest.fixture
def engine(started_alone, own_daemon, prompt):
    """Attached to a running daemon, before each test and after it."""
    if own_daemon.process is None or own_daemon.process.poll() is not None:
        own_daemon.start()
    wait_for_hits(started_alone, prompt)
    yield started_alone
    own_daemon.resume()
    drain(started_alone)


def drain(engine):
    """An engine stops stepping for the copies of a stalled daemon, until it hears from it again.

    It gives up on copies older than `PULL_LIMIT` too, and then takes their answers at its next
    request. On a busy machine, a test pauses the daemon for that long.
    """

    def is_drained(driver):
        if driver.scheduler.connector._scheduler._saves.age > PULL_LIMIT:
            driver.results(driver.add([1], count=1))
        return not driver.used_pages()

    engine.call(lambda driver: driver.step_until(lambda: is_drained(driver)))
    engine.settle()


def wait_for_hits(engine, prompt):
    tokens = prompt(200)
    assert wait_until(lambda: (result := engine.run(tokens)).loaded and result.tokens) == greedy(
        tokens
    )


def stored(engine, prompt):
    tokens = prompt()
    wait_until(lambda: engine.run(tokens).loaded == 512)
    engine.forget()
    return tokens


def start_load(engine, daemon, tokens):
    """Leaves the request with a copy in flight that the paused daemon does not answer."""
    wait_until(lambda: not daemon.status().pool.leased_bytes)
    name = engine.add(tokens)
    wait_until(lambda: daemon.status().pool.leased_bytes, "the lookup")
    daemon.status()  # it answers in order, so the lookup's answer has left
    daemon.pause()
    engine.call(lambda driver: driver.step_until(driver.used_pages))
    return name


def start_prefill(engine, daemon, tokens):
    """Leaves the request after its first chunk, with all later saves going to a paused daemon."""
    name = engine.add(tokens)
    engine.call(lambda driver: driver.step_until(driver.used_pages))
    daemon.pause()
    return name


def test_the_daemon_is_absent_at_first(started_alone, own_daemon, prompt):
    tokens = prompt()
    for _ in range(2):
        assert started_alone.run(tokens)[:2] == (greedy(tokens), 0)
    log = started_alone.log.read_text()
    assert log.count("start `kvd serve`") == 1
    assert "failed loads are recomputed" in log
    own_daemon.start()
    wait_for_hits(started_alone, prompt)


def test_the_daemon_is_killed_during_a_load(engine, own_daemon, prompt):
    tokens = stored(engine, prompt)
    failures = engine.metric("kvd_failed_loads")
    with engine.counting(failed=512):
        name = start_load(engine, own_daemon, tokens)
        own_daemon.kill()
        assert engine.results(name)[0].tokens == greedy(tokens)
    assert engine.metric("kvd_failed_loads") == failures + 1
    with engine.counting(daemon_away=512):
        assert engine.run(tokens)[:2] == (greedy(tokens), 0)
    own_daemon.start()
    wait_for_hits(engine, prompt)


def test_the_daemon_is_killed_during_a_save(engine, own_daemon, prompt):
    tokens = prompt()
    failures = engine.metric("kvd_failed_saves")
    assert engine.results(start_prefill(engine, own_daemon, tokens))[0].tokens == greedy(tokens)
    assert engine.used_pages() > 0
    own_daemon.kill()
    drain(engine)
    assert engine.metric("kvd_failed_saves") > failures


def test_an_aborted_load_keeps_its_pages_until_it_ends(engine, own_daemon, prompt):
    name = start_load(engine, own_daemon, stored(engine, prompt))
    engine.call(lambda driver: driver.engine.abort_request([name]))
    other = prompt()
    assert engine.results(engine.add(other))[0].tokens == greedy(other)
    assert engine.used_pages() == 512 // 32
    own_daemon.resume()
    engine.settle()
    wait_until(lambda: not own_daemon.status().pool.leased_bytes, "the lease's end")


def test_a_paused_daemon_holds_up_only_the_load_in_flight(engine, own_daemon, prompt):
    tokens, unreachable = stored(engine, prompt), stored(engine, prompt)
    name = start_load(engine, own_daemon, tokens)
    for other in unreachable, prompt():
        assert engine.results(engine.add(other))[0][:2] == (greedy(other), 0)
    assert name not in engine.call(lambda driver: list(driver.finished))
    own_daemon.resume()
    assert engine.results(name)[0][:2] == (greedy(tokens), 512)
    wait_for_hits(engine, prompt)


@pytest.mark.parametrize("ending", ["finished", "aborted", "preempted"])
def test_pages_are_not_reused_under_an_unanswered_save(engine, own_daemon, prompt, ending):
    def end_after_two_chunks(driver, name):
        driver.step()
        if ending == "aborted":
            driver.engine.abort_request([name])
            return
        if ending == "preempted":
            assert driver.llm.reset_prefix_cache(reset_running_requests=True)
        driver.results(name)

    tokens = prompt()
    engine.call(end_after_two_chunks, start_prefill(engine, own_daemon, tokens))
    for _ in range(4):  # these go through every free page
        other = prompt(900)
        assert engine.results(engine.add(other))[0].tokens == greedy(other)
    own_daemon.resume()
    drain(engine)
    wait_for_hits(engine, prompt)
    assert engine.run(tokens)[:2] == (greedy(tokens), 512)


def test_unanswered_saves_hold_at_most_half_of_the_pages(engine, own_daemon, prompt):
    prompts = [prompt(700), prompt(700)]
    names = [engine.add(tokens) for tokens in prompts]
    engine.call(lambda driver: driver.step_until(driver.used_pages))
    own_daemon.pause()
    assert [result.tokens for result in engine.results(*names)] == list(map(greedy, prompts))
    assert engine.used_pages() in range(PAGES // 2 - 3, PAGES // 2 + 1)


def test_a_full_pool_costs_only_hits(start_engine, prompt):
    with Daemon(pool_size="2MiB") as tiny, start_engine(kvd_config(tiny.socket)) as engine:
        tokens = prompt()
        assert [engine.run(tokens).tokens for _ in range(2)] == [greedy(tokens)] * 2
        assert engine.metric("kvd_failed_saves") > 0
        assert engine.used_pages() == 0
