"""All that changes the KV changes the keys, and a reset leaves the old blocks behind."""

import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy, write_adapter
from tests.daemons import wait_until


def test_cache_salt(plain, prompt):
    tokens = prompt()
    salts = ["a", "b", None, "a", "b", None]
    assert [plain.run(tokens, cache_salt=salt).loaded for salt in salts] == [0] * 3 + [512] * 3


def test_adapters(start_engine, daemon, prompt, tmp_path):
    from vllm.lora.request import LoRARequest

    tokens = prompt()
    one = LoRARequest("a", 1, write_adapter(tmp_path / "one", 1))
    two = LoRARequest("a", 2, write_adapter(tmp_path / "two", 2))
    with start_engine(kvd_config(daemon.socket), enable_lora=True, dtype="bfloat16") as engine:
        kinds = [{}, {"cache_salt": "a"}, {"lora": one}, {"lora": two}]
        cold = [engine.run(tokens, count=1, **kind) for kind in kinds]
        assert [result.loaded for result in cold] == [0] * 4
        assert [engine.run(tokens, count=1, **kind).loaded for kind in kinds] == [512] * 4

        write_adapter(tmp_path / "one", 3)
        again = LoRARequest("a", 1, one.lora_path, load_inplace=True)
        with engine.counting(bypassed=512):
            assert engine.run(tokens, count=1, lora=again).loaded == 0


def test_images(plain, prompt):
    """The CPU build runs no vision model, so this takes the keys of vLLM's own requests."""

    def keys(driver, tokens, images):
        from vllm import SamplingParams
        from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
        from vllm.v1.request import Request

        features = [
            MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 200))
            for name, offset in images
        ]
        request = Request("r", tokens, SamplingParams(), None, mm_features=features)
        return driver.scheduler.connector._scheduler.keys.chain(request).keys(512)

    tokens = prompt()
    text = plain.call(keys, tokens, [])
    images = [("f" * 63 + "0", 140), ("f" * 63 + "1", 140), ("f" * 63 + "0", 141)]
    chains = [text, *(plain.call(keys, tokens, [image]) for image in images)]
    assert [len(set(column)) for column in zip(*chains, strict=True)] == [1, 4, 4, 4]


def test_weights_and_settings(start_engine, daemon, weights, plain, prompt, tmp_path):
    copy, tuned = (shutil.copytree(weights("gqa"), tmp_path / name) for name in ("copy", "tuned"))
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.embed_tokens.weight"][500, 7] += 0.01
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    tokens = prompt()
    daemon.clear()  # the log has only the nearest few
    plain.run(tokens)
    for settings, args, told in [
        ({}, {"model": copy}, None),
        ({}, {"model": tuned}, r"weights is \w{16} here, and \w{16} there$"),
        ({}, {"dtype": "bfloat16"}, "dtype is bfloat16 here, and float32 there$"),
        ({}, {"hf_overrides": rope}, r"config.rope_theta is 500000.0 here, and 10000.0 there$"),
        ({"revision": "v2"}, {}, r"weights is v2 here, and \w{16} there$"),
    ]:
        with start_engine(kvd_config(daemon.socket, **settings), **args) as engine:
            assert engine.run(tokens, count=1).loaded == (0 if told else 512), (settings, args)
            if told:
                wait_for_near_match(engine, told)


def wait_for_near_match(engine, differences):
    line = re.compile(rf"this engine cannot use the [\d,]+ blocks of .*\): {differences}", re.M)
    wait_until(lambda: line.search(engine.log.read_text()), "the near match in the log")


def test_block_tokens_is_a_setting(start_engine, daemon, plain, prompt):
    tokens = prompt(600)
    daemon.clear()  # the log has only the nearest few
    plain.run(tokens)
    with start_engine(kvd_config(daemon.socket, block_tokens=48), block_size=32) as engine:
        engine.run(tokens)
        assert engine.run(tokens)[:2] == (greedy(tokens), 6 * 96)
        wait_for_near_match(engine, "block size is 96 here, and 128 there$")


@pytest.fixture(scope="module")
def learner(start_engine, daemon):
    with start_engine(kvd_config(daemon.socket), max_num_batched_tokens=256) as engine:
        yield engine


def reset(driver, **options):
    return driver.llm.reset_prefix_cache(reset_connector=True, **options)


def test_a_reset_with_saves_in_flight(learner, daemon, plain, prompt):
    def prefill_with_old_weights(driver, tokens):
        driver.llm.collective_rpc("flip_embeddings")
        name = driver.add(tokens)
        driver.step_until(driver.used_pages)
        return name

    def new_weights(driver):
        driver.step()
        driver.llm.collective_rpc("flip_embeddings")
        return reset(driver, reset_running_requests=True)

    before, during = prompt(), prompt()
    learner.run_spoilt(before)
    name = learner.call(prefill_with_old_weights, during)
    daemon.pause()
    try:
        assert learner.call(new_weights)
    finally:
        daemon.resume()
    assert learner.results(name)[0].tokens == greedy(during)
    learner.settle()
    assert learner.run(during)[:2] == (greedy(during), 512)
    assert learner.run(before)[:2] == (greedy(before), 0)
    assert learner.used_pages() == 0


def test_two_engines_that_reset_do_not_meet(learner, start_engine, daemon, prompt):
    """Each may now have any weights."""
    tokens = prompt()
    with start_engine(kvd_config(daemon.socket)) as other:
        assert learner.call(reset)
        learner.run_spoilt(tokens)
        for _ in range(3):
            assert other.call(reset)
            assert other.run(tokens)[:2] == (greedy(tokens), 0)


def test_a_reset_fails_while_a_load_is_in_flight(learner, prompt):
    def reset_during_load(driver, tokens):
        driver.forget()
        name = driver.add(tokens)
        (request,) = driver.scheduler.requests.values()
        while not driver.used_pages():  # scheduled, and not yet run
            output = driver.scheduler.schedule()
        assert request.status.name == "WAITING_FOR_REMOTE_KVS"
        succeeded = driver.scheduler.connector.reset_cache()
        executor = driver.engine.engine_core.engine_core.model_executor
        driver.scheduler.update_from_output(output, executor.execute_model(output))
        driver.results(name)
        return succeeded

    tokens = prompt()
    learner.run(tokens)
    assert learner.call(reset_during_load, tokens) is False


def test_sleep_and_wake(learner, daemon, prompt):
    """The CPU worker keeps its memory in sleep, so this also calls the hooks that a GPU's does."""

    def hook(driver, name):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        getattr(get_kv_transfer_group(), name)()

    def attached():
        return len(daemon.status().workers)

    tokens = prompt()
    learner.results(learner.add(tokens, count=1))  # its saves are not yet reported
    count = attached()
    learner.call(lambda driver: driver.llm.sleep(reset_connector=False))
    for _ in range(2):
        learner.call(hook, "unregister_kv_caches")
    wait_until(lambda: attached() == count - 1, "the worker to detach")
    for _ in range(2):
        learner.call(hook, "restore_kv_caches")
    learner.call(lambda driver: driver.llm.wake_up())
    assert learner.run(tokens)[:2] == (greedy(tokens), 512)
    assert attached() == count

    learner.results(learner.add(prompt(), count=1))
    learner.call(lambda driver: (driver.llm.sleep(), driver.llm.wake_up()))
    assert [learner.run(tokens).loaded for _ in range(2)] == [0, 512]
