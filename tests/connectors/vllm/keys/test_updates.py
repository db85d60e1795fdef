"""New weights in a running engine: no old KV under new keys, and sharing again once named."""

import copy
import itertools
from contextlib import ExitStack

import pytest
import torch

from tests.connectors.vllm import models
from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.connectors.vllm.scheduler.test_handoff import PREFILL, decoded

REVISION = "run-{weight_version}"
_versions = map(str, itertools.count())


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The directory of other weights, and transformers' tokens with them."""
    model, folder = copy.deepcopy(models.build("gqa")), tmp_path_factory.mktemp("tuned")
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    model.save_pretrained(folder)

    def expected(tokens):
        output = model.generate(torch.tensor([tokens]), max_new_tokens=8, eos_token_id=[])
        return output[0, len(tokens) :].tolist()

    return folder, expected


@pytest.fixture(scope="module")
def run(start_engine, daemon):
    """Two engines of one training run."""
    configs = [
        kvd_config(daemon.socket, r, revision=REVISION) for r in ("kv_producer", "kv_consumer")
    ]
    with ExitStack() as stack:
        yield [
            stack.enter_context(start_engine(configs[0], max_num_batched_tokens=256)),
            stack.enter_context(start_engine(configs[1], pipeline_parallel_size=2)),
        ]


@pytest.fixture
def pair(run, weights):
    """With the first weights, under a new version."""
    version = next(_versions)
    for engine in run:
        engine.call(reload, weights("gqa"))
        engine.call(tell, version)
    return run


def reload(driver, folder):
    driver.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def load_weights(driver, folder):
    """As the worker extensions of RL frameworks do."""

    def load(model):
        from safetensors.torch import load_file

        model.load_weights(load_file(folder / "model.safetensors").items())

    driver.llm.apply_model(load)


def transfer(driver, folder):
    """vLLM's own calls, with a back end that reads a file: the real ones need a GPU."""

    def connect(worker):
        from unittest import mock

        from safetensors.torch import load_file

        def receive(info):
            name = "model.layers.0.self_attn.v_proj.weight"
            for own, fused in worker.get_model().named_parameters():
                if own == name.replace("v_proj", "qkv_proj"):
                    fused.data[-192:] = load_file(info["file"])[name]

        worker.worker.weight_transfer_engine = mock.Mock(update_weights=receive)

    driver.llm.collective_rpc(connect)
    driver.llm.start_weight_update()
    driver.llm.update_weights({"update_info": {"file": str(folder / "model.safetensors")}})
    driver.llm.finish_weight_update()


def behind_the_core(driver, folder):
    """Some frameworks call the workers themselves."""
    executor = driver.engine.engine_core.engine_core.model_executor
    executor.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


def first_chunk(driver, tokens):
    driver.forget()
    name = driver.add(tokens)
    driver.step_until(driver.used_pages)
    return name


def tell(driver, version):
    driver.llm.update_weight_version(version)


def pause(driver, **options):
    """What AsyncLLM's pause_generation and resume_generation do."""
    core = driver.engine.engine_core.engine_core
    core.pause_scheduler("keep", **options)
    core.resume_scheduler()


def test_an_engine_that_was_told_no_version_shares_nothing(run, prompt):
    tokens = prompt(300)
    assert [engine.run(tokens).loaded for engine in run * 2] == [0, 0, 256, 256]


@pytest.mark.parametrize("update", [reload, load_weights, transfer, behind_the_core])
def test_an_update_without_a_reset(pair, tuned, prompt, update):
    (folder, expected), before, after = tuned, prompt(300), prompt(300)
    updated, other = pair if update is not reload else pair[::-1]
    updated.run(before)
    updated.call(update, folder)
    assert updated.run(before)[:2] == (expected(before), 0)
    updated.run(after)
    assert other.run(after)[:2] == (greedy(after), 0)
    assert other.run(before)[:2] == (greedy(before), 256)


def test_a_save_that_was_planned_before_the_update_was_known(pair, tuned, prompt):
    (updated, other), tokens = pair, prompt(700)
    name = updated.call(first_chunk, tokens)
    updated.call(behind_the_core, tuned[0])
    updated.results(name)
    updated.settle()
    assert other.run(tokens)[:2] == (greedy(tokens), 256)


def test_a_load_that_was_planned_before_the_update_was_known(pair, tuned, prompt):
    def update_after_scheduling(driver, tokens, folder):
        driver.forget()
        name = driver.add(tokens)
        while not driver.used_pages():
            output = driver.scheduler.schedule()
        behind_the_core(driver, folder)
        executor = driver.engine.engine_core.engine_core.model_executor
        driver.scheduler.update_from_output(output, executor.execute_model(output))
        return driver.results(name)[0].tokens

    (folder, expected), tokens = tuned, prompt(300)
    pair[0].run(tokens)
    assert pair[0].call(update_after_scheduling, tokens, folder) == expected(tokens)
    pair[0].settle()


def test_an_engine_without_a_run_leaves_the_others(start_engine, daemon, plain, tuned, prompt):
    """Two trainers may both call their weights "1"."""
    (folder, expected), tokens = tuned, prompt(300)
    with start_engine(kvd_config(daemon.socket)) as engine:
        plain.run(tokens)
        engine.call(pause, clear_cache=False)
        assert engine.run(tokens)[:2] == (greedy(tokens), 256)
        engine.call(reload, folder)
        engine.call(tell, "1")
        assert [engine.run(tokens)[:2] for _ in range(2)] == [
            (expected(tokens), n) for n in (0, 256)
        ]
        assert (
            engine.call(lambda driver: driver.scheduler.connector._scheduler.keys.version) is None
        )
        assert engine.log.read_text().count("update_weight_version()") == 1
        tokens = prompt(300)
        assert decoded(plain, tokens, engine.run(tokens, **PREFILL).params) == (greedy(tokens), 0)


@pytest.mark.parametrize(
    "order", ["update tell", "pause update tell", "update tell pause", "pause update tell pause"]
)
def test_engines_that_are_told_the_same_version_share_again(pair, tuned, prompt, order):
    (folder, expected), tokens = tuned, prompt(300)
    calls = {"update": (reload, folder), "tell": (tell, next(_versions)), "pause": (pause,)}
    assert [engine.run(tokens).loaded for engine in pair] == [0, 256]
    for engine, name in itertools.product(pair, order.split()):
        engine.call(*calls[name])
    assert [engine.run(tokens)[:2] for engine in pair] == [(expected(tokens), n) for n in (0, 256)]


def test_a_pause_ends_sharing_until_the_version_is_told_again(pair, prompt):
    (one, other), tokens = pair, prompt(300)
    one.run(tokens)
    other.run(prompt(4))
    other.call(pause, clear_cache=False)
    assert other.run(tokens).loaded == 256
    other.call(pause)
    assert other.run(tokens).loaded == 0
    longer = tokens + prompt(100)
    one.run(longer)
    other.call(lambda driver: tell(driver, driver.llm.get_weight_version()))
    assert other.run(longer)[:2] == (greedy(longer), 384)


def test_old_kv_in_the_engines_own_prefix_cache(pair, tuned, prompt):
    (updated, other), (folder, expected), version = pair, tuned, next(_versions)
    tokens, fresh = prompt(700), prompt(700)
    updated.run(tokens[:200])
    for engine in pair:
        engine.call(reload, folder)
        engine.call(tell, version)
    with updated.bypassing("stale_prefix", 2):  # the second builds on what the first computed
        assert [updated.run_warm(tokens[:n]).loaded for n in (400, 700)] == [128, 384]
    assert [updated.run_warm(fresh[:n]).loaded for n in (400, 700)] == [0, 384]
    assert other.run(tokens)[:2] == (expected(tokens), 0)
    assert other.run(fresh)[:2] == (expected(fresh), 640)


def test_a_request_that_runs_through_an_update(pair, tuned, prompt):
    (updated, other), (folder, expected), version = pair, tuned, next(_versions)
    tokens = prompt(700)
    name = updated.call(first_chunk, tokens)
    for engine in pair:
        engine.call(pause, clear_cache=False)
        engine.call(reload, folder)
        engine.call(tell, version)
    updated.results(name)
    with updated.bypassing("stale_prefix"):
        updated.run_warm(tokens)
    assert other.run(tokens)[:2] == (expected(tokens), 0)


def test_a_handoff_between_versions(pair, tuned, weights, prompt):
    (prefill, decode), (folder, expected) = pair, tuned
    tokens, version = prompt(300), next(_versions)
    assert decoded(decode, tokens, prefill.run(tokens, **PREFILL).params) == (greedy(tokens), 299)
    decode.call(reload, folder)
    decode.call(tell, version)
    assert decoded(decode, tokens, prefill.run(tokens, **PREFILL).params) == (expected(tokens), 0)

    # Prefill has been updated since it was told decode's version.
    tokens = prompt(300)
    prefill.call(tell, version)
    prefill.call(reload, weights("gqa"))
    assert decoded(decode, tokens, prefill.run(tokens, **PREFILL).params) == (expected(tokens), 0)
    assert "prefill was told another weight version" in decode.log.read_text()

    # A reset may hide any change. Decode takes the KV, but must not pass it on as its own.
    tokens = prompt(300)
    prefill.call(tell, version)
    prefill.run(prompt(4))
    prefill.call(pause)
    with decode.bypassing("foreign_kv"):
        assert decoded(decode, tokens, prefill.run(tokens, **PREFILL).params)[1] == 299
    with decode.bypassing("stale_prefix"):
        decode.run_warm(tokens)
    assert decode.run(tokens)[:2] == (expected(tokens), 0)


def test_a_sleep_that_discards_the_weights(pair, prompt):
    (engine, _), tokens = pair, prompt(300)
    engine.run(tokens)
    for level, loaded in (1, 256), (2, 0):
        engine.call(lambda driver, level: driver.llm.sleep(level, reset_connector=False), level)
        engine.call(lambda driver: driver.llm.wake_up())
        assert engine.run(tokens).loaded == loaded


@pytest.mark.parametrize("family", ["window", "mamba"])
def test_old_pages_of_a_hybrid_model(start_engine, daemon, prompt, family):
    def new_weights(driver):
        driver.llm.collective_rpc("flip_embeddings")
        tell(driver, "1")

    old, fresh = prompt(700), prompt(700)
    with start_engine(kvd_config(daemon.socket), family) as engine:
        engine.call(lambda driver: driver.llm.collective_rpc("flip_embeddings"))
        engine.run(old[:300])
        engine.call(new_weights)
        with engine.bypassing("stale_prefix"):
            for tokens in old, fresh[:300], fresh:
                engine.run_warm(tokens)
        assert engine.run(old)[:2] == (greedy(old, family=family), 0)
        assert engine.run(fresh)[:2] == (greedy(fresh, family=family), 640)
