"""An adapter is known by what the workers loaded. The oracle is the same engine without kvd."""

import itertools
import json
import shutil
import threading
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save
from vllm.lora.request import LoRARequest

from tests.connectors.vllm.engines import kvd_config

LORA = {"enable_lora": True, "max_loras": 1, "max_cpu_loras": 2}
_ids = itertools.count(1)


def train(folder, seed):
    """Overwrites the files in place, as `cp` does."""
    folder.mkdir(exist_ok=True)
    random = torch.Generator().manual_seed(seed)
    tensors = {}
    for layer, (module, width) in itertools.product([0, 2], [("v_proj", 192), ("o_proj", 384)]):
        stem = f"base_model.model.model.layers.{layer}.self_attn.{module}"
        tensors[f"{stem}.lora_A.weight"] = torch.randn(8, 384, generator=random) / 8
        tensors[f"{stem}.lora_B.weight"] = torch.randn(width, 8, generator=random) / 2
    (folder / "adapter_model.safetensors").write_bytes(save(tensors))
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def adapter(folder):
    return LoRARequest("a", next(_ids), str(folder))


def in_place(lora):
    return LoRARequest(lora.lora_name, lora.lora_int_id, lora.lora_path, load_inplace=True)


def add_lora(driver, lora):
    driver.engine.add_lora(lora)


def evict(driver, folder):
    for number in 1001, 1002:
        driver.engine.add_lora(LoRARequest("filler", number, str(folder)))


@pytest.fixture(scope="module")
def engines(start_engine, daemon):
    with (
        start_engine(kvd_config(daemon.socket), **LORA) as engine,
        start_engine(kvd_config(daemon.socket), pipeline_parallel_size=2, **LORA) as staged,
        start_engine(None, **LORA) as vanilla,
    ):
        yield engine, staged, vanilla


@pytest.fixture(params=["one rank", "two ranks"])
def engine(engines, request):
    return engines[request.param == "two ranks"]


@pytest.fixture
def other(engines, engine):
    """It stands for the same engine after a restart, too."""
    return engines[engine is engines[0]]


@pytest.fixture
def answers(engines, tmp_path):
    """What the adapters of seeds 1 and 2 make of some tokens."""

    def of(tokens):
        loras = [adapter(train(tmp_path / f"oracle{seed}", seed)) for seed in (1, 2)]
        old, new = (engines[2].run(tokens, lora=lora).tokens for lora in loras)
        assert old != new
        return old, new

    return of


def test_a_copy_shares_from_its_first_request(engine, other, answers, prompt, tmp_path):
    tokens = prompt(300)
    expected, _ = answers(tokens)
    assert engine.run(tokens, lora=adapter(train(tmp_path / "a", 1)))[:2] == (expected, 0)
    copy = adapter(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert [other.run(tokens, lora=copy)[:2] for _ in range(2)] == [(expected, 256)] * 2


@pytest.mark.parametrize("how", ["a new id", "add_lora in place", "the request in place"])
def test_a_retrained_adapter(engine, other, answers, prompt, tmp_path, how):
    """The engine's own prefix cache knows an adapter by name and path, and serves the old KV."""
    tokens = prompt(300)
    old, new = answers(tokens)
    lora = adapter(train(tmp_path / "a", 1))
    assert engine.run(tokens, lora=lora).tokens == old
    train(tmp_path / "a", 2)
    if how == "a new id":
        lora = adapter(tmp_path / "a")
    elif how == "add_lora in place":
        engine.call(add_lora, in_place(lora))
    else:
        with engine.bypassing("load_inplace"):
            engine.run_warm(tokens, lora=in_place(lora))
    with engine.bypassing("stale_prefix"):
        assert engine.run_warm(tokens, lora=lora).loaded == 256
    assert engine.run(tokens, lora=lora)[:2] == (new, 0)
    assert other.run(tokens, lora=adapter(tmp_path / "a"))[:2] == (new, 256)


def test_a_stale_prefix_of_one_adapter_costs_the_others_nothing(engines, prompt, tmp_path):
    engine, tokens = engines[0], prompt(600)
    lora = adapter(train(tmp_path / "a", 1))
    engine.run(tokens[:300], lora=lora)
    engine.run_warm(tokens[:300])
    engine.call(
        add_lora, in_place(LoRARequest("a", lora.lora_int_id, str(train(tmp_path / "a", 2))))
    )
    assert engine.run_warm(tokens).loaded == 256
    assert engine.run(tokens).loaded == 512


def test_files_that_change_after_they_were_loaded(engine, other, answers, prompt, tmp_path):
    """A server loads its --lora-modules with add_lora, long before their first request."""
    tokens = prompt(300)
    old, new = answers(tokens)
    lora = adapter(train(tmp_path / "a", 1))
    engine.call(add_lora, lora)
    engine.run(prompt(4), lora=adapter(tmp_path / "oracle2"))  # takes the one slot
    train(tmp_path / "a", 2)
    assert engine.run(tokens, lora=lora)[:2] == (old, 0)
    assert other.run(tokens, lora=adapter(tmp_path / "a"))[:2] == (new, 0)
    assert engine.run(tokens, lora=lora)[:2] == (old, 256)


def test_an_adapter_that_is_evicted_and_read_again(engine, answers, prompt, tmp_path):
    tokens = prompt(300)
    old, new = answers(tokens)
    lora = adapter(train(tmp_path / "a", 1))
    assert [engine.run(tokens, lora=lora)[:2] for _ in range(2)] == [(old, 0), (old, 256)]
    engine.call(evict, tmp_path / "oracle1")
    assert engine.run(tokens, lora=lora)[:2] == (old, 256)
    engine.call(evict, tmp_path / "oracle1")
    train(tmp_path / "a", 2)
    assert [engine.run(tokens, lora=lora)[:2] for _ in range(2)] == [(new, 0), (new, 256)]
    assert engine.metric("kvd_failed_loads") == 0


def test_files_that_change_while_a_request_waits(engines, answers, prompt, tmp_path):
    """The workers have named the old files, and then load the new."""

    def name_but_do_not_run(driver, tokens, lora):
        driver.forget()
        name = driver.add(tokens, lora=lora)
        (state,) = driver.scheduler.connector._scheduler.requests
        driver.step_until(lambda: state.phase.name != "NAMING")
        return name

    engine, other, _ = engines
    for stored in False, True:
        tokens = prompt(300)
        old, new = answers(tokens)
        if stored:
            other.run(tokens, lora=adapter(tmp_path / "oracle1"))
        with engine.bypassing("changed_adapter"):
            name = engine.call(name_but_do_not_run, tokens, adapter(train(tmp_path / "a", 1)))
            train(tmp_path / "a", 2)
            assert engine.results(name)[0].tokens == new
        engine.settle()
        assert engine.run(tokens, lora=adapter(tmp_path / "oracle1"))[:2] == (old, 256 * stored)


@pytest.mark.parametrize("retrained", [False, True])
def test_pages_from_before_a_slow_hash_count_as_its_adapters(engines, prompt, tmp_path, retrained):
    def run_unnamed(driver, tokens, lora):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        watcher, gate = get_kv_transfer_group()._worker._watcher, threading.Event()
        watcher._background.submit(gate.wait)
        with mock.patch.object(watcher, "_timeout", 0):
            driver.run(tokens, lora=lora)
        gate.set()

    engine, tokens, lora = engines[0], prompt(600), adapter(train(tmp_path / "a", 1))
    with engine.bypassing("unknown_adapter"):
        engine.call(run_unnamed, tokens[:200], lora)
    if retrained:
        train(tmp_path / "a", 2)
        engine.call(add_lora, in_place(lora))
    assert engine.run_warm(tokens, lora=lora).loaded == 128
    assert engine.run(tokens, lora=lora).loaded == (0 if retrained else 512)


def test_an_adapter_in_memory(engine, other, answers, prompt, tmp_path):
    """A trainer gives the workers tensors. The path is only a label, though it holds files."""

    def load_tensors(worker, number, label, folder):
        from vllm.lora.request import _TensorLoRARequest

        tensors = load_file(folder / "adapter_model.safetensors")
        config = json.loads((folder / "adapter_config.json").read_text())
        lora = _TensorLoRARequest("a", number, label, _lora_tensors=tensors, _peft_config=config)
        worker.add_lora(lora)

    tokens = prompt(300)
    old, new = answers(tokens)
    lora = adapter(tmp_path / "oracle1")
    assert other.run(tokens, lora=lora).tokens == old
    args = lora.lora_int_id, lora.lora_path, tmp_path / "oracle2"
    engine.call(lambda driver: driver.llm.collective_rpc(load_tensors, args=args))
    with engine.bypassing("unknown_adapter", 2):
        assert [engine.run(tokens, lora=lora)[:2] for _ in range(2)] == [(new, 0)] * 2


def test_ranks_that_loaded_different_files(engines, answers, prompt, tmp_path):
    def load_own(worker, number, folder):
        worker.add_lora(LoRARequest("a", number, str(folder / f"oracle{worker.rank + 1}")))

    engine, staged, _ = engines
    tokens = prompt(300)
    old, _ = answers(tokens)
    lora = adapter(tmp_path / "oracle1")
    staged.call(lambda d: d.llm.collective_rpc(load_own, args=(lora.lora_int_id, tmp_path)))
    with staged.bypassing("unknown_adapter"):
        assert staged.run(tokens, lora=lora).tokens != old
    assert engine.run(tokens, lora=lora)[:2] == (old, 0)


def test_other_target_modules(engines, start_engine, daemon, answers, prompt, tmp_path):
    tokens = prompt(300)
    whole, _ = answers(tokens)
    lora = adapter(tmp_path / "oracle1")
    engines[0].run(tokens, lora=lora)
    with start_engine(kvd_config(daemon.socket), lora_target_modules=["o_proj"], **LORA) as narrow:
        cold = narrow.run(tokens, lora=lora)
        assert cold.loaded == 0
        assert cold.tokens != whole
        assert narrow.run(tokens, lora=lora)[:2] == (cold.tokens, 256)


def test_the_schedulers_thread_reads_no_adapter(engines, prompt, tmp_path):
    """With one rank, that is also the thread that runs the model."""

    def threads_that_hash(driver, tokens, lora):
        from kvd.connectors.vllm.worker import watcher

        threads, name = set(), watcher._name

        def spy(source):
            threads.add(threading.current_thread())
            return name(source)

        with mock.patch.object(watcher, "_name", spy):
            driver.run(tokens, lora=lora)
        return [thread is threading.current_thread() for thread in threads]

    lora = adapter(train(tmp_path / "a", 1))
    assert engines[0].call(threads_that_hash, prompt(4), lora) == [False]
