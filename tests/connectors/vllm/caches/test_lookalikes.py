"""Pages of one shape that hold different things, and so must not stand in for each other."""

from functools import partial
from types import SimpleNamespace

import pytest
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends import flash_attn

from kvd.connectors.vllm.worker.heads import most_kv_heads
from tests.connectors.vllm.caches import families
from tests.connectors.vllm.caches.families import Family, attention, qwen3
from tests.connectors.vllm.caches.test_families import hand_off
from tests.connectors.vllm.caches.test_unknown import UNKNOWN
from tests.connectors.vllm.simulator import continued, text


def test_windows_with_more_heads_than_the_model_states(start):
    """MiMo-V2 has 4 KV heads, but 8 in its windows. At TP8 each rank has one of either."""

    def layer(config, number, name):
        own = max(8 // config.parallel_config.tensor_parallel_size, 1)
        window = {"sliding_window": 128, "all_heads": 8, "num_kv_heads": own}
        yield name, attention(config, name, **window if number else {})

    family, overrides = Family(layer, kv_heads=4), {"swa_num_key_value_heads": 8}
    mimo = partial(start, family, hf_overrides=overrides)
    with mimo(tp=8) as prefill, mimo(tp=8) as decode:
        assert hand_off(prefill, decode, text(300)) == 299


@pytest.mark.parametrize(
    ("fields", "heads"),
    [
        ({"num_attention_heads": 64, "linear_num_value_heads": 32, "num_kv_shared_layers": 20}, 4),
        ({"vision_config": {"num_key_value_heads": 16}, "num_global_key_value_heads": None}, 4),
        ({"num_key_value_heads_per_layer": [4, 2, 8]}, 8),
        ({"num_attention_groups": 6}, 12),  # a rank's head must be one head of either
        ({"block_configs": [16, None, 8]}, 8),
    ],
)
def test_the_heads_that_a_layer_may_have(fields, heads):
    blocks = [
        SimpleNamespace(attention=SimpleNamespace(n_heads_in_group=size))
        for size in fields.get("block_configs", ())
    ]
    config = SimpleNamespace(**{"num_attention_heads": 64} | fields | {"block_configs": blocks})
    model = SimpleNamespace(hf_text_config=config, get_total_num_kv_heads=lambda: 4)
    assert most_kv_heads([model]) == heads


def test_a_drafter_with_the_name_of_an_earlier_stages_layer(start):
    """Mistral Large 3's drafter is numbered from the count of its own stage's layers."""

    def layer(config, number, name):
        yield name, attention(config, name)
        if number == 2:
            name = "model.layers.1.attn"
            yield name, attention(config, name, is_draft_layer=True, contents="draft")

    family = Family(layer, layers=3, kv_heads=8)
    with start(family, pp=3) as prefill, start(family, pp=3) as decode:
        assert hand_off(prefill, decode, text(300)) == 299


@pytest.mark.parametrize(("window", "loaded"), [(100, 0), (128, 128)])
def test_a_window_that_has_dropped_the_first_pages_of_a_key(start, window, loaded):
    def layer(config, number, name):
        yield name, attention(config, name, sliding_window=window if number else None)

    family, prompt = Family(layer, kv_heads=8, blocks=300), text(250)
    with start(family, block_size=16) as small, start(family, block_size=64) as large:
        large.run(prompt[:140])
        small.run(prompt, 12)
        assert large.run(continued(prompt, 262), forget=False)[0] == loaded
        large.run(prompt[:193] + text(5), forget=False)  # it resumes inside the second key


def test_amds_generations_have_different_fp8(start, monkeypatch):
    """An indexer's keys are fp8 even in a model with bfloat16 KV: fnuz on gfx942, not on gfx950."""
    prompt, hits = text(300), []
    for minor in 4, 5, 4:
        gpu = SimpleNamespace(
            device_name="rocm",
            is_rocm=lambda: True,
            get_device_capability=partial(DeviceCapability, 9, minor),
            fp8_dtype=current_platform.fp8_dtype,
        )
        monkeypatch.setattr("kvd.connectors.vllm.worker.formats.current_platform", gpu)
        with start("GLM-5") as engine:
            hits.append(engine.run(prompt)[0])
    assert hits == [0, 0, 256]


def test_a_plugins_back_end_with_the_name_of_vllms(start, logged):
    class FlashAttentionBackend(flash_attn.FlashAttentionBackend):
        pass

    prompt = text(300)
    for backend in flash_attn.FlashAttentionBackend, FlashAttentionBackend:
        with start(qwen3(backend=backend)) as engine:
            assert engine.run(prompt)[0] == 0
    assert f"kvd does not know how {__name__}.FlashAttentionBackend packs" in logged.text


def test_unknown_states_in_two_layouts(start, monkeypatch):
    prompt = text(300)
    for layout in "SD", "DS":
        monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda layout=layout: layout)
        with start(UNKNOWN["FutureStateSpec"]) as engine:
            assert engine.run(prompt)[0] == 0


def test_rows_that_aiter_shuffles(start, logged):
    family = Family(partial(families.dense, impl=SimpleNamespace(_shuffle_kv_layout=True)))
    prompt = text(300)
    with start(family) as engine:
        assert [engine.run(prompt)[0] for _ in range(2)] == [0, 0]
    assert "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT" in logged.text
