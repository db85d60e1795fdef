"""Each family's caches, through reuse and hand-offs between engines of different splits."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import vllm

import kvd
from kvd.connectors.vllm.worker import formats
from tests import released
from tests.connectors.vllm.caches import families
from tests.connectors.vllm.caches.families import FAMILIES, Family
from tests.connectors.vllm.caches.ranks import Rank
from tests.connectors.vllm.simulator import PREFILL, continued, text
from tests.daemons import Daemon


def hand_off(prefill, decode, prompt, **args):
    """The tokens that decode loads."""
    _, params = prefill.run(prompt, 1, PREFILL, **args)
    return decode.run(prompt, params=params, **args)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_reuse_and_hand_off_across_tp_and_pp(start, family, logged):
    with start(family, tp=4) as wide, start(family, tp=2, pp=2) as deep:
        prompt = text(1100)
        assert wide.run(prompt)[0] == 0
        assert deep.run(prompt)[0] == 1024
        assert hand_off(deep, wide, text(700)) == 699
    assert "kvd does not know" not in logged.text


@pytest.mark.parametrize("family", ["DeepSeek-V4", "DeepSeek-V4.1", "Llama-4", "DFlash"])
def test_hand_offs_that_share_keys_and_end_anywhere(start, family):
    """DeepSeek-V4.1's last layers write only a prompt's last window, so no two may share one."""
    prompt = text(1100)
    with start(family) as prefill, start(family, tp=2) as decode:
        for length in 620, 518, 513, 512, 1025, 1030, 90:
            assert hand_off(prefill, decode, prompt[:length]) == length - 1


@pytest.mark.parametrize("family", ["DeepSeek-V4", "DeepSeek-V4.1", "Llama-4", "GLM5-Next"])
def test_a_load_goes_on_from_the_engines_own_hit(start, family):
    prompt = text(1100)
    with start(family, tp=2) as prefill, start(family, tp=4) as decode:
        decode.run(prompt[:600])
        assert 0 < hand_off(prefill, decode, prompt, forget=False) <= 1099 - 512


@pytest.mark.parametrize("family", ["DeepSeek-V4", "DeepSeek-V4.1", "DFlash"])
def test_a_drafter_that_reads_ahead(start, family):
    with start(family, lookahead=2) as first, start(family, lookahead=2, tp=2) as second:
        prompt = text(600)
        first.run(prompt)
        assert second.run(prompt)[0] == 512
        assert hand_off(first, second, text(513)) == 511


def test_hand_offs_between_nodes(start):
    with Daemon(pool_size="256MiB") as far:
        for family in "DeepSeek-V4", "DeepSeek-V4.1", "DFlash":
            with start(family, tp=2) as prefill, start(family, daemon=far) as decode:
                for length in 1100, 1025:
                    assert hand_off(prefill, decode, text(length)) == length - 1


def test_the_released_daemon_serves_rings_and_shares(start):
    with Daemon(prefix=released.prefix()) as old:
        first, second = (start("DeepSeek-V4.1", tp=tp, daemon=old) for tp in (2, 4))
        with first, second:
            prompt = text(700)
            assert hand_off(first, second, prompt) == 699
            assert second.run(prompt)[0] == 640


@pytest.mark.parametrize("family", ["DeepSeek-V4", "DeepSeek-V4.1"])
def test_staged_pages(start, family):
    class Unshared(Rank):
        def zeros(self, size):
            return torch.zeros(size, dtype=torch.int8)

    with start(family, tp=2, worker=Unshared) as staged, start(family) as shared:
        assert hand_off(staged, shared, text(300)) == hand_off(shared, staged, text(300)) == 299


def test_after_a_failed_pull_a_model_with_rings_resumes_at_a_whole_key(start, daemon):
    prompt = text(700)
    with start("DeepSeek-V4.1", daemon=daemon) as unreachable, start("DeepSeek-V4.1") as decode:
        decode.run(prompt)
        assert hand_off(unreachable, decode, prompt) == 640


def test_nvfp4_with_heads_first(start, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LBHNC")
    with start("NVFP4", tp=16) as prefill, start("NVFP4") as decode:
        assert hand_off(prefill, decode, text(300)) == 299


@pytest.mark.parametrize("family", ["DeepSeek-V3.2", "GLM5-Next"])
def test_packed_pages_cross_tp_only_at_the_same_dcp(start, family):
    with start(family, tp=2, dcp=2) as prefill, start(family, tp=4, dcp=2) as decode:
        assert hand_off(prefill, decode, text(700)) == 699
        with start(family, tp=2) as whole:
            assert hand_off(prefill, whole, text(700)) == 0


def test_replicas_each_save_a_share_and_the_pool_has_it_once(start, large_daemon, monkeypatch):
    layers, put = [], kvd.Cache.put

    def counted(cache, *args, **kwargs):
        layers.append(len(kwargs["layers"]))
        return put(cache, *args, **kwargs)

    monkeypatch.setattr(kvd.Cache, "put", counted)
    before = large_daemon.metric("kvd_transfer_bytes_total", op="put")
    with start("DeepSeek-V3.2", tp=4) as engine:
        engine.run(text(300))
    assert layers == [1] * 8  # each rank: one layer of latents, and one of the indexer's
    moved = large_daemon.metric("kvd_transfer_bytes_total", op="put") - before
    assert moved == 256 * 4 * (656 + 132)


def test_large_short_windows_are_saved_at_the_end_and_every_eighth_key(start, logged):
    prompt = text(2500)
    with start("DeepSeek-V4") as engine:
        engine.run(prompt[:2400])
        assert engine.run(prompt)[0] == 2304
        assert engine.run(prompt[:2100] + text(200))[0] == 2048
        assert engine.run(prompt[:1100])[0] == 0
    assert "at a prompt's end and every 2048 tokens" in logged.text


def test_an_answers_kv_under_r_swa_is_not_a_prompts(start):
    prompt = text(250)
    with start("R-SWA") as engine:
        engine.run(prompt, 20)
        assert engine.run(continued(prompt, 270))[0] == 128


def test_a_stages_copy_of_an_earlier_layers_cache(start):
    """DeepSeek-V4.1's layers read an earlier layer's latents, which each later stage keeps too."""

    def layer(config, number, name):
        yield from families.deepseek_v41(config, number, name)
        if number == 2 and config.parallel_config.pipeline_parallel_size == 3:
            yield "model.layers.1.attn", families.v41_latent(1)

    family = FAMILIES["DeepSeek-V4.1"]._replace(layer=layer)
    with start(family) as whole, start(family, pp=3) as stages:
        assert hand_off(whole, stages, text(300)) == hand_off(stages, whole, text(300)) == 299


def test_padding_between_a_blocks_kernel_pages(start):
    """vLLM's view for connectors has the padding at the block's end, but its kernels do not."""

    def layer(config, number, name):
        yield name, families.latent(config, families.MultiHeadLatentAttention)
        own, cache = families.indexer(config, name, families.KimiK3IndexerCache)
        plain = cache.get_kv_cache_config(config)
        spec = replace(plain.spec, page_size_padded=256 * 144)
        cache.get_kv_cache_config = lambda _: replace(plain, spec=spec)
        yield own, cache

    family = Family(layer, block_size=256)
    with start(family) as prefill, start(family, tp=2) as decode:
        assert hand_off(prefill, decode, text(600)) == 599


def test_the_listed_back_ends_are_vllms():
    source = "".join(
        path.read_text()
        for folder in ("v1/attention", "models", "model_executor/models")
        for path in (Path(vllm.__file__).parent / folder).rglob("*.py")
    )
    defined = set(re.findall(r'(?:class |name=")(\w+Backend)\b', source))
    assert formats.ROW_BACKENDS.union(*formats.REPLICATED_BACKENDS.values()) <= defined
