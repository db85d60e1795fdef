"""Engines get one name if and only if they compute the same KV. vLLM's real configurations, with
no engine."""

import dataclasses
import importlib
import inspect
import json
import logging
import os
import pkgutil
import re
import shutil
import time
import typing
from copy import deepcopy
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import vllm.config
from safetensors.torch import load_file, save_file
from vllm import SamplingParams, envs
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

import kvd
from kvd.connectors.vllm.identity import classified, fields, worker_methods
from kvd.connectors.vllm.identity.model_name import (
    adapter_settings,
    name_parts,
    starts_private,
    weights_on_node,
)
from kvd.connectors.vllm.identity.weights import OWN_FILES
from kvd.connectors.vllm.keys.keys import Keys
from kvd.connectors.vllm.settings import Settings

MIB = 1 << 20


def configure(model, **args):
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32"}
    return EngineArgs(model=str(model), **defaults | args).create_engine_config()


def model_name(config, revision, copies=(), packed=False, **settings):
    return name_parts(config, Settings(revision=revision, **settings), copies, packed).name


def name(model, revision=None, **args):
    return model_name(configure(model, **args), revision)


@pytest.fixture(autouse=True)
def no_digest_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


@pytest.fixture
def folder(weights, tmp_path):
    return shutil.copytree(weights("gqa"), tmp_path / "model")


@pytest.fixture
def warnings(monkeypatch):
    lines = []

    def note(record):
        lines.extend([record.getMessage()] * (record.levelno >= logging.WARNING))
        return True

    # Not a handler, since vLLM removes those when it sets up its log.
    monkeypatch.setattr(logging.getLogger("vllm.kvd"), "filters", [note])
    return lines


# Settings.


def configurations():
    """VllmConfig, and each dataclass that the types of the fields that kvd walks lead to."""
    known = {}
    for module in pkgutil.iter_modules(vllm.config.__path__):
        known |= vars(importlib.import_module(f"vllm.config.{module.name}"))
    found = [vllm.config.VllmConfig, vllm.config.LoRAConfig]
    for holder in found:
        for field in dataclasses.fields(holder):
            if fields.verdict_on(holder, field.name) == "harmless":
                text = field.type if isinstance(field.type, str) else repr(field.type)
                kinds = (known.get(word) for word in re.findall(r"\w+", text))
                kinds = {k for k in kinds if dataclasses.is_dataclass(k) and k not in found}
                found += [k for k in kinds if not typing.get_origin(k)]
    return found


def test_every_field_is_classified():
    found = configurations()
    assert {"MultiModalConfig", "PassConfig", "EPLBConfig"} <= {kind.__name__ for kind in found}
    assert [
        f"{kind.__name__}.{field.name}"
        for kind in found
        for field in dataclasses.fields(kind)
        if not fields.verdict_on(kind, field.name)
    ] == []


def test_every_environment_variable_is_classified():
    names = [variable.removeprefix("VLLM_") for variable in envs.environment_variables]
    assert [name for name in names if not classified.ENVIRONMENT.verdict(name)] == []


def test_every_worker_method_is_classified():
    from vllm.v1.worker.cpu_worker import CPUWorker  # it has the GPU worker's methods too

    methods = {name for name, _ in inspect.getmembers(CPUWorker, inspect.isfunction)}
    known = worker_methods.UPDATES | worker_methods.OPAQUE | worker_methods.HARMLESS
    assert {name for name in methods - known if not name.startswith("_")} == set()


def test_every_model_that_chooses_its_own_files_is_listed():
    root = Path(vllm.__file__).parent
    chooses = re.compile(r"(secondary_weights|allow_patterns_overrides) *=")
    assert [
        file
        for file in [*root.glob("models/**/*.py"), *root.glob("model_executor/models/**/*.py")]
        if chooses.search(file.read_text()) and not OWN_FILES & {*file.parts, file.stem}
    ] == []


@pytest.mark.parametrize("part", ["cache_config", "parallel_config", "model_config", None])
def test_an_unknown_field_joins_unless_it_has_its_default(folder, part, warnings):
    from pydantic import Field

    config = configure(folder)
    usual = model_name(config, None)
    holder = getattr(config, part) if part else config
    news = [
        ("plain", int, 1),
        ("checked", int, Field(default=1, gt=0)),
        ("made", set, dataclasses.field(default_factory=set)),
    ]
    holder.__class__ = dataclasses.make_dataclass(
        "Newer", news, bases=(type(holder),), kw_only=True
    )
    defaults = {"plain": 1, "checked": 1, "made": set()}
    names = []
    for change in {}, {"plain": 2}, {"plain": 3}, {"checked": 2}, {"made": {"a"}}, {"plain": 2}:
        vars(holder).update(defaults | change)
        names.append(model_name(config, None))
    assert (names[0], names[-1], len(set(names))) == (usual, names[1], 5)
    assert "plain" in warnings[0]


def test_environment(folder, monkeypatch):
    config = configure(folder)
    usual = model_name(config, None)
    monkeypatch.setitem(envs.environment_variables, "VLLM_NEW", lambda: os.getenv("VLLM_NEW", "a"))
    for variable, value, shares in [
        ("VLLM_NEW", "a", True),
        ("VLLM_NEW", "b", False),
        ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "0", True),
        ("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1", False),
        ("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random", False),
        ("VLLM_BATCH_INVARIANT", "1", False),
        ("VLLM_MARLIN_INPUT_DTYPE", "int8", not vllm.__version__.startswith("0.28")),
        ("VLLM_KV_CACHE_LAYOUT", "HND", True),
        ("VLLM_NIXL_SIDE_CHANNEL_PORT", "5601", True),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert (model_name(config, None) == usual) == shares, variable
            assert os.environ[variable] == value


def test_settings_that_leave_kv_alone_share(folder, warnings):
    usual = name(folder)
    for args in [
        {"tensor_parallel_size": 3, "pipeline_parallel_size": 2, "block_size": 32},
        {"served_model_name": "other", "seed": 5, "max_model_len": 512, "max_logprobs": 3},
        {"max_num_seqs": 3, "max_num_batched_tokens": 300, "scheduling_policy": "priority"},
        {"enable_prefix_caching": False, "enforce_eager": False, "load_format": "safetensors"},
        {"enable_lora": True, "lora_target_modules": ["o_proj"], "trust_remote_code": True},
        {"additional_config": {"gdn_prefill_backend": "triton"}},
        *(
            {"kv_transfer_config": vllm.config.KVTransferConfig("KvdConnector", kv_role=role)}
            for role in ("kv_producer", "kv_consumer")
        ),
    ]:
        assert name(folder, **args) == usual, args
    assert warnings == []


def test_settings_that_shape_kv_do_not_share(folder):
    changes = [
        {},
        {"dtype": "bfloat16"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"kv_cache_dtype_skip_layers": ["0"]},
        {"attention_config": vllm.config.AttentionConfig(use_non_causal=True)},
        {"additional_config": {"a_platforms_own": 1}},
        {"worker_cls": "tests.connectors.vllm.spoiler.Spoiler"},
    ]
    for revision in None, "v1":
        assert len({name(folder, revision, **args) for args in changes}) == len(changes)


def test_a_draft_counts_only_if_it_has_weights(folder, tmp_path):
    """The CPU build refuses drafts, so they join a configuration that it has accepted."""
    config = configure(folder)

    def drafting(**args):
        config.speculative_config = vllm.config.SpeculativeConfig(
            num_speculative_tokens=2,
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
            **args,
        )
        config.instance_id = str(time.time_ns())
        return model_name(config, None)

    names = [name(folder)]
    assert drafting(method="ngram") == names[0]
    draft = shutil.copytree(folder, tmp_path / "draft")
    for _ in range(3):
        change_one_value(draft)
        names.append(drafting(method="draft_model", model=str(draft)))
    assert (len(set(names)), names[1]) == (3, names[3])


def test_media_settings_do_not_share(folder, tmp_path):
    config, names = configure(folder), []
    scales = {"mm_encoder_attn_dtype": "fp8", "mm_encoder_fp8_scale_path": str(tmp_path / "s")}
    for number, args in enumerate(
        [
            {"video_pruning_rate": 0.5},
            {"video_pruning_rate": 0.5, "video_pruning_method": "vidcom2"},
            {"media_io_kwargs": {"video": {"num_frames": 4}}},
            scales,
            scales,
            {},
            {"mm_processor_cache_gb": 0, "mm_encoder_tp_mode": "data"},
        ]
    ):
        (tmp_path / "s").write_text(str(number))
        config.model_config.multimodal_config = vllm.config.MultiModalConfig(**args)
        names.append(model_name(config, None))
    assert (len(set(names)), names[-1]) == (6, names[-2])


def test_a_model_class_counts_by_its_code(folder, tmp_path, monkeypatch):
    config = configure(folder)
    names = [model_name(config, None)]
    monkeypatch.syspath_prepend(tmp_path)
    models = config.model_config.registry.models
    monkeypatch.setitem(models, "LlamaForCausalLM", models["LlamaForCausalLM"])  # to restore it
    config.model_config.model_class_overrides = {"LlamaForCausalLM": "own_llama:Llama"}
    for code in "one = 1", "one = 2":
        (tmp_path / "own_llama.py").write_text(code)
        names.append(model_name(config, None))
    assert len(set(names)) == 3


def test_extraction_of_other_layers_hidden_states_has_another_name(folder):
    config, names = configure(folder), []
    for layers in [0, 1], [0, 2], [0, 1]:
        config.speculative_config = vllm.config.SpeculativeConfig(
            method="extract_hidden_states",
            num_speculative_tokens=1,
            draft_model_config={"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
            target_model_config=config.model_config,
            target_parallel_config=config.parallel_config,
        )
        names.append(model_name(config, "v1"))
    assert names[0] == names[2] != names[1]


def test_a_function_of_overrides_shares_between_paths(folder, weights):
    def longer(config):
        config.rms_norm_eps = 0.1
        return config

    assert name(folder, hf_overrides=longer) == name(weights("gqa"), hf_overrides=longer)
    assert name(folder, hf_overrides=longer) != name(folder, hf_overrides=lambda config: config)


def test_adapter_settings(folder):
    def of(**args):
        return adapter_settings(configure(folder, enable_lora=True, dtype="bfloat16", **args))

    assert of() == of(max_loras=4, max_lora_rank=64, lora_dtype="bfloat16") == {}
    assert of(lora_dtype="float16") == {"lora_dtype": "float16"}
    modules = ["o_proj", "qkv_proj"]
    assert of(lora_target_modules=modules[::-1]) == {"target_modules": modules}


@pytest.mark.parametrize(("method", "tokens"), [("ngram", 0), ("draft_model", 0), ("eagle", 1)])
@pytest.mark.parametrize("connector", ["KvdConnector", "ExampleConnector"])
def test_keys_cover_the_tokens_that_a_drafter_reads(folder, method, tokens, connector):
    """Even where vLLM's own hashes do not, as on 0.34 beside a connector that lacks them."""
    transfer = vllm.config.KVTransferConfig(connector, kv_role="kv_both")
    config = configure(folder, kv_transfer_config=transfer)
    config.speculative_config = vllm.config.SpeculativeConfig(
        method=method,
        model=None if method == "ngram" else str(folder),
        num_speculative_tokens=2,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    if hasattr(config, "_resolve_num_hash_lookahead_tokens"):
        config.num_hash_lookahead_tokens = config._resolve_num_hash_lookahead_tokens()
    assert Keys(config, None).lookahead == tokens


# Releases.


def across_releases(config, monkeypatch, **settings):
    """Which of these releases have the name that 0.35.0 has by default, and how many names."""
    names = {}
    for version in "0.35.0", "0.34.0", "0.35.0+cu129", "0.35.0+fork", "0.35.1", "0.36.0":
        monkeypatch.setattr(vllm, "__version__", version)
        names[version] = model_name(config, None, **settings)
    monkeypatch.setattr(vllm, "__version__", "0.35.0")
    usual = model_name(config, None)
    return [version for version in names if names[version] == usual], len(set(names.values()))


def test_only_tested_releases_share_unless_the_operator_says(folder, monkeypatch, warnings):
    of = partial(across_releases, configure(folder), monkeypatch)
    assert of() == (["0.35.0", "0.34.0", "0.35.0+cu129"], 4)
    assert of(share_across_releases=False) == ([], 6)
    assert of(packed=True) == ([], 6)
    assert warnings == []
    shared, names = of(share_across_releases=True)
    assert (len(shared), names) == (6, 1)
    assert "vLLM 0.36.0" in warnings[-1]


@pytest.mark.parametrize(
    ("family", "args"),
    [
        ("window", {}),
        ("gqa", {"model_impl": "transformers"}),
        ("gqa", {"hf_overrides": {"is_new": True}}),
        ("gqa", {"hf_overrides": {"attention_bias": True}}),
        ("gqa", {"additional_config": {"a_platforms_own": 1}}),
    ],
    ids=str,
)
def test_anything_untested_keeps_the_release(weights, monkeypatch, family, args):
    config = configure(weights(family), **args)
    assert across_releases(config, monkeypatch) == (["0.35.0"], 6)
    assert across_releases(config, monkeypatch, share_across_releases=True) == ([], 1)
    vouched = model_name(config, None, share_across_releases=True)
    assert vouched != name(weights("gqa"))
    before = model_name(config, None)
    monkeypatch.setattr("kvd.connectors.vllm.identity.release.transformers.__version__", "9.0.0")
    assert model_name(config, None) != before


def test_a_config_counts_by_its_meaning(folder):
    file, usual = folder / "config.json", name(folder)
    config = json.loads(file.read_text())
    theta = config.pop("rope_parameters")["rope_theta"]
    del config["head_dim"], config["mlp_bias"]
    older = {"rope_theta": int(theta), "rope_scaling": None, "transformers_version": "4.42.3"}
    other = shutil.copytree(folder, folder.with_name("other"))
    (other / "config.json").write_text(json.dumps(config | older))
    assert name(other) == usual
    assert name(folder, hf_overrides={"max_position_embeddings": 4096}) == usual


def test_keys_with_an_adapter_or_an_unknown_field_keep_the_release(folder, monkeypatch):
    model = kvd.Model("m", block_tokens=2, layers=1, kv_heads=1, head_dim=8, dtype="float32")

    def key(version, settings, lora=None, **extra):
        monkeypatch.setattr(vllm, "__version__", version)
        config.kv_transfer_config.kv_connector_extra_config = settings
        request = Request("r", [1, 2], SamplingParams(extra_args=extra), None, lora_request=lora)
        keys = Keys(config, model)
        keys.inputs(request).adapter = "contents"
        return keys.chain(request).keys(2)

    transfer = vllm.config.KVTransferConfig("KvdConnector", kv_role="kv_both")
    config, vouched = (
        configure(folder, kv_transfer_config=transfer),
        {"share_across_releases": True},
    )
    assert key("0.34.0", {}) == key("0.35.0", {})
    for request in {"lora": LoRARequest("a", 1, "/a")}, {"steering": 1}:
        assert key("0.34.0", {}, **request) != key("0.35.0", {}, **request)
        assert key("0.34.0", vouched, **request) == key("0.35.0", vouched, **request)


# Weights.


def change_one_value(folder):
    """In place, with the file's size and times kept, and far from any sample."""
    file = folder / "model.safetensors"
    before = file.stat()
    with file.open("r+b") as weights:
        weights.seek(MIB + MIB // 2)
        byte = weights.read(1)[0]
        weights.seek(-1, os.SEEK_CUR)
        weights.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_weights_are_known_by_their_contents_and_read_once(folder, tmp_path, bytes_hashed):
    size = (folder / "model.safetensors").stat().st_size
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    time.sleep(0.05)
    first = name(folder)
    assert sum(bytes_hashed) == size
    assert (name(folder), sum(bytes_hashed)) == (first, size)
    assert name(copy) == first
    change_one_value(folder)
    assert name(folder) != first
    change_one_value(folder)
    assert name(folder) == first


def test_another_nodes_copy_of_the_weights_counts_if_it_differs(folder, tmp_path):
    def on_node(path):
        config = configure(path)
        assert weights_on_node(config, None) is None  # the scheduler sees the same files
        config.parallel_config.nnodes = 2
        return weights_on_node(config, None)

    def spanning(*paths):
        return model_name(configure(folder), None, map(on_node, paths))

    copy = shutil.copytree(folder, tmp_path / "copy")
    assert spanning(folder, copy) == name(folder)
    change_one_value(copy)
    assert len({name(folder), spanning(folder, copy), spanning(copy, folder)}) == 3


def test_digests_that_cannot_be_kept_or_are_damaged_cost_only_time(folder, tmp_path, warnings):
    time.sleep(0.05)
    first = name(folder)
    (memo,) = (tmp_path / "cache/kvd/digests").iterdir()
    memo.write_bytes(b"\xff" * 10)
    assert name(folder) == first
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert name(folder) == first
    assert "VLLM_CACHE_ROOT" in warnings[0]


def test_files_beside_the_weights(folder):
    names = [name(folder)]
    for inert in "README.md", "tokenizer.json", "generation_config.json", "eval_results.json":
        (folder / inert).write_text("{ }")
    torch.save({"other": torch.ones(1)}, folder / "pytorch_model.bin")
    assert name(folder) == names[0]
    names.append(name(folder, "v1"))
    for file in "modeling.py", "preprocessor_config.json", "rope.json":
        for text in "{}", '{"a": 1}':
            (folder / file).write_text(text)
            names += [name(folder), name(folder, "v1")]
    names.append(name(folder, trust_remote_code=True))
    assert len(set(names)) == len(names)


def test_a_file_that_fails_to_be_read_costs_only_the_sharing(folder, warnings, monkeypatch):
    (folder / "notes.json").write_text("{}")
    monkeypatch.setattr(os, "preadv", mock.Mock(side_effect=OSError("Stale file handle")))
    assert name(folder, "v1") != name(folder, "v1")
    assert "could not be read" in warnings[0]


@pytest.mark.parametrize("loader", ["auto", "dummy"])
def test_rays_data_parallel_ranks_share_even_their_private_keys(folder, loader):
    from vllm.v1.engine.utils import _apply_dp_identity_suffix

    connector = vllm.config.KVTransferConfig("KvdConnector", kv_role="kv_both")
    config, found = configure(folder, load_format=loader, kv_transfer_config=connector), set()
    for rank in range(2):
        own = deepcopy(config)
        _apply_dp_identity_suffix(own, rank)
        (keys := Keys(own, None)).reset()
        found.add((model_name(own, None), keys.epoch))
    assert found == {(model_name(config, None), keys.epoch)}


def test_shards_in_a_folder_of_their_own_count(folder):
    (folder / "tensors").mkdir()
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "tensors/a.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "tensors/a.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    first = name(folder)
    assert name(folder) == first or vllm.__version__.startswith("0.28")  # it loads none of them
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, folder / "tensors/a.safetensors")
    assert name(folder) != first


def test_a_hub_id_its_snapshot_and_a_copy_share(tmp_path, warnings):
    from huggingface_hub import snapshot_download

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot = snapshot_download(model, allow_patterns=["config.json", "model.safetensors"])
    copy = shutil.copytree(snapshot, tmp_path / "copy", copy_function=shutil.copyfile)
    torch.save({}, copy / "training_args.bin")  # which a full download has
    assert name(model) == name(snapshot) == name(copy)
    assert warnings == []


@pytest.mark.parametrize("how", ["written", "linked", "moved"])
def test_weights_that_change_during_the_start_are_unknown(folder, tmp_path, how, warnings):
    """The engine may have loaded either."""
    newer = shutil.copytree(folder, tmp_path / "newer")
    change_one_value(newer)
    newer_name = name(newer)
    (link := tmp_path / "current").symlink_to(folder)
    config = configure(link if how == "linked" else folder)
    older_name = model_name(config, None)
    time.sleep(0.05)
    if how == "written":
        change_one_value(folder)
    elif how == "linked":
        link.unlink()
        link.symlink_to(newer)
    else:
        folder.rename(tmp_path / "older")
        newer.rename(folder)
    assert model_name(config, None) not in (older_name, newer_name)
    assert "has changed since the engine began to start" in warnings[0]


@pytest.mark.parametrize("loader", ["dummy", "tensorizer", "npcache", "modelexpress"])
def test_a_loader_that_reads_elsewhere_needs_a_revision(folder, loader, warnings):
    def loaded(revision):
        config = configure(folder)
        config.load_config.load_format = loader
        return model_name(config, revision)

    assert len({name(folder), loaded(None), loaded(None)}) == 3
    assert loader in warnings[0] and '"revision"' in warnings[0]
    assert loaded("v1") == loaded("v1") != loaded("v2")


def test_an_engine_that_takes_weights_from_a_trainer_starts_private(folder):
    learner = configure(folder, weight_transfer_config=vllm.config.WeightTransferConfig())
    assert starts_private(learner, None)
    assert not starts_private(learner, "v1") and not starts_private(configure(folder), None)
