"""Which requests and engines share blocks, and which must not."""

import inspect
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
from safetensors.torch import load_file, save_file
from sglang.srt.managers.req import Req
from sglang.srt.multimodal.cache.prefix_identity import EMPTY_MEDIA_PREFIX, MediaPrefixIdentity
from sglang.srt.server_args import ServerArgs

import kvd
from kvd.connectors.sglang.hooks import loses_weights
from kvd.connectors.sglang.identity import classified
from kvd.connectors.sglang.identity.keys import Keys
from kvd.connectors.sglang.identity.model_name import changed_settings
from kvd.connectors.sglang.settings import LIMITED_FLAGS, REFUSED_FLAGS, Settings, check_engine
from tests.connectors.sglang import cpu_layers
from tests.connectors.vllm.models import greedy, write_adapter

MODEL = kvd.Model("m", block_tokens=2, layers=1, kv_heads=1, head_dim=1, dtype="float32")


def test_every_setting_and_request_field_has_one_verdict():
    lists = classified.READ, classified.SHAPING, classified.ADAPTER, classified.HARMLESS
    names = [name for one in lists for name in one]
    assert len(names) == len(set(names))
    assert set(ServerArgs.__struct_fields__) <= set(names)
    assert {*REFUSED_FLAGS, *LIMITED_FLAGS} <= classified.READ
    fields = [*classified.REQUEST_KEYED, *classified.REQUEST_BYPASSING]
    assert sorted([*fields, *classified.REQUEST_HARMLESS]) == sorted(
        inspect.signature(Req).parameters
    )


def test_shaping_and_unknown_settings_join_the_name(monkeypatch):
    defaults = {"port": 1, "training_free_loop": None, "brand_new": 0, "also_new": 0}
    args = SimpleNamespace(port=2, training_free_loop="x", brand_new={3, 1}, also_new=0)
    monkeypatch.setenv("SGLANG_BRAND_NEW", "1")
    monkeypatch.setenv("SGLANG_LOG_MS", "1")
    found = changed_settings(args, defaults)
    assert found == {"training_free_loop": "x", "brand_new": [1, 3], "SGLANG_BRAND_NEW": "1"}


def keys_with(**flags):
    unset = dict.fromkeys(classified.ADAPTER | classified.FOREIGN_MEDIA)
    return Keys(MODEL, SimpleNamespace(**unset | flags), "launch")


@pytest.fixture
def keys():
    return keys_with()


def request(**fields):
    plain = {"lora_id": None, "extra_key": None, "_user_cache_salt": None}
    plain |= {"multimodal_inputs": None, "media_prefix_identity": EMPTY_MEDIA_PREFIX}
    return SimpleNamespace(full_untruncated_fill_ids=[1, 2, 3, 4], **plain | fields)


def test_an_extra_key_cannot_pose_as_an_adapter(keys):
    adapted = keys.chain(request(lora_id="id", extra_key="id")).keys(4)
    posing = request(extra_key="id")
    assert keys.chain(posing) is None and posing.skip_radix_cache_insert
    assert keys.chain(request(lora_id="id", extra_key="id")).keys(4) == adapted


def with_image(offset, digest, **fields):
    identity = MediaPrefixIdentity(((offset, digest),))
    return request(multimodal_inputs=object(), media_prefix_identity=identity, **fields)


def test_the_whole_digest_of_an_image_counts_from_its_block(keys):
    images = (2, bytes(32)), (2, bytes(31) + b"1"), (3, bytes(32))
    chains = [keys.chain(one).keys(4) for one in (request(), *(with_image(*i) for i in images))]
    assert [len(set(block)) for block in zip(*chains, strict=True)] == [1, 4]


def test_images_bypass_where_another_may_have_encoded_them(keys):
    assert keys.chain(with_image(2, bytes(32), lora_id="id", extra_key="id")) is None
    for flag in classified.FOREIGN_MEDIA:
        assert flag in ServerArgs.__struct_fields__
        assert keys_with(**{flag: True}).chain(with_image(2, bytes(32))) is None


def test_clones_of_a_process_share_no_new_weights(keys):
    keys.expect_clones()
    assert keys.chain(request()).keys(4) == MODEL.keys([1, 2, 3, 4])
    keys.new_epoch(is_stale=False)
    assert keys.chain(request()) is None


@pytest.mark.parametrize(
    ("backup", "tags", "lost"),
    [
        (False, None, True),
        (False, ["weights"], True),
        (False, ["kv_cache"], False),
        (True, None, False),
    ],
)
def test_weights_that_are_released_without_a_backup_count_as_new(backup, tags, lost):
    engine = SimpleNamespace(enable_memory_saver=True, enable_weights_cpu_backup=backup)
    assert loses_weights(engine, tags) is lost


@pytest.mark.parametrize("field", [*sorted(classified.REQUEST_BYPASSING), "multimodal_inputs"])
def test_requests_in_doubt_bypass(keys, field):
    req = request()
    assert keys.chain(req).keys(4) == MODEL.keys([1, 2, 3, 4])
    # SGLang keeps the field under this name.
    assert f"self.{field}" in "".join(inspect.getsource(base) for base in Req.__mro__[:-1])
    setattr(req, field, 0)
    assert keys.chain(req) is None


@pytest.mark.parametrize(
    ("text", "said"),
    [('{"soket": "x"}', "soket"), ("{socket: x}", "JSON"), ('{"timeout": 0}', "timeout")],
)
def test_bad_settings_are_named(monkeypatch, text, said):
    monkeypatch.setenv("KVD_SGLANG", text)
    with pytest.raises(kvd.InvalidRequest, match=f"KVD_SGLANG.*{said}"):
        Settings.from_environment()


@pytest.mark.parametrize(
    "given",
    [
        {"enable_hierarchical_cache": True},
        {"speculative_algorithm": "EAGLE"},
        {"enable_return_routed_experts": True},
        {"enable_prefill_weight_versions": True},
        {"kv_canary": "log"},
    ],
)
def test_engines_out_of_reach_are_refused_by_name(given):
    args = SimpleNamespace(**msgspec.structs.asdict(ServerArgs(model_path="m")) | given)
    with pytest.raises(kvd.InvalidRequest, match=next(iter(given)).replace("_", "-")):
        check_engine(args, None)


def test_salts(plain, prompt):
    tokens = prompt()
    salts = [{"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}, {}]
    assert [plain.run(tokens, count=1, **salt).loaded for salt in salts * 2] == [0] * 4 + [512] * 4


def test_a_bidirectional_prompt_neither_loads_nor_saves(plain, prompt):
    def run(driver, tokens):
        # SGLang allows the field only with a back end that needs a GPU.
        manager = driver.engine.tokenizer_manager
        with mock.patch.object(manager, "_validate_bidir_prefix_len"):
            return driver.run(tokens, count=1, bidir_prefix_len=400).loaded

    tokens = prompt()
    assert [plain.call(run, tokens) for _ in range(2)] == [0, 0]
    assert [plain.run(tokens, count=1).loaded for _ in range(2)] == [0, 512]
    assert plain.call(run, tokens) == 0
    assert "bypasses kvd (bidir_prefix_len)" in plain.log.read_text()


def test_other_weights_stay_apart(start_engine, plain, weights, prompt, tmp_path):
    plain.run(tokens := prompt())
    with start_engine(model=retrained(weights("gqa"), tmp_path)) as other:
        assert other.run(tokens).loaded == 0


def test_random_weights_do_not_take_a_revisions_name(start_engine, prompt):
    named = {"revision": "v1"}
    with start_engine(settings=named, load_format="dummy") as dummy:
        dummy.run(tokens := prompt())
    with start_engine(settings=named) as real:
        assert real.run(tokens) == (greedy(tokens), 0, 0)


def test_scrambled_weights_reach_no_other_engine(start_engine, plain, prompt):
    def check(driver, action):
        from sglang.srt.managers.io_struct import CheckWeightsReqInput

        manager = driver.engine.tokenizer_manager
        assert driver.wait(manager.check_weights(CheckWeightsReqInput(action=action), None))[0][0]

    with start_engine() as engine:
        for action, shared in ("snapshot", 512), ("reset_tensors", 0):
            engine.call(check, action)
            engine.run(tokens := prompt(), count=1)
            assert plain.run(tokens) == (greedy(tokens), shared, shared)


def test_fp8_stays_within_the_engine(start_engine, plain, prompt):
    with start_engine(kv_cache_dtype="fp8_e5m2", prepare=cpu_layers.fp8) as fp8:
        plain.run(tokens := prompt())
        first, second = fp8.run(tokens), fp8.run(tokens)
        assert (first.loaded, second) == (0, (first.tokens, 512, 512))
        assert "kv-3x2x64-float8_e5m2" in fp8.log.read_text()
        assert "shares blocks only within SGLang" in fp8.log.read_text()


def test_back_ends_that_scale_differently_stay_apart(start_engine, prompt):
    def as_triton():
        from kvd.connectors.sglang.identity import model_name

        cpu_layers.fp8()
        model_name._back_ends = lambda _: {"triton"}

    with start_engine(kv_cache_dtype="fp8_e5m2", prepare=cpu_layers.fp8) as native:
        native.run(tokens := prompt(), count=1)
    with start_engine(kv_cache_dtype="fp8_e5m2", prepare=as_triton) as triton:
        assert [triton.run(tokens, count=1).loaded for _ in range(2)] == [0, 512]


def retrained(source, folder):
    tensors = load_file(source / "model.safetensors")
    tensors["model.embed_tokens.weight"] *= -1
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text((source / "config.json").read_text())
    return folder


def test_new_weights_get_no_old_block(start_engine, plain, weights, prompt, tmp_path):
    changed, old, new = retrained(weights("gqa"), tmp_path), prompt(), prompt()
    with start_engine() as engine:
        engine.run_warm(old, count=1)  # its save may be in flight
        engine.update(changed, flush=True)
        computed = engine.run(old)
        assert computed.loaded == 0 and computed.tokens != greedy(old)
        assert engine.run(old) == (computed.tokens, 512, 512)
        engine.run_warm(new)
        assert plain.run(new) == (greedy(new), 0, 0)
        # Without a flush, the engine itself goes on with old KV. That must not be saved.
        engine.update(weights("gqa"), flush=False)
        assert engine.run_warm(new).cached == 599
        assert engine.run(new) == (greedy(new), 0, 0)


def reload(driver, folder):
    assert driver.engine.unload_lora_adapter("a").success
    assert driver.engine.load_lora_adapter("a", str(folder)).success


def test_adapters_go_by_their_contents(start_engine, prompt, tmp_path):
    write_adapter(tmp_path, 1, "o_proj")
    tokens, args = prompt(), {"enable_lora": True, "lora_backend": "torch_native"}
    with start_engine(lora_paths=[f"a={tmp_path}"], prepare=cpu_layers.adapters, **args) as engine:
        assert engine.run(tokens) == (greedy(tokens), 0, 0)
        assert engine.run(tokens, cache_salt="a").loaded == 0
        first = engine.run(tokens, lora_path="a")
        assert first.loaded == 0 and first.tokens != greedy(tokens)
        write_adapter(tmp_path, 2, "o_proj")
        assert engine.run(tokens, lora_path="a") == (first.tokens, 512, 512)
        engine.call(reload, tmp_path)
        second = engine.run(tokens, lora_path="a")
        assert second.loaded == 0 and second.tokens != first.tokens
        write_adapter(tmp_path, 1, "o_proj")
        engine.call(reload, tmp_path)
        assert engine.run(tokens, lora_path="a") == (first.tokens, 512, 512)
