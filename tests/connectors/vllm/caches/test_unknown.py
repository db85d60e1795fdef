"""Page types, back ends and managers of a vLLM that is newer than kvd."""

import re
from dataclasses import dataclass, fields, replace

import pytest
import torch
import vllm
from vllm.model_executor.layers.attention.cross_attention import CrossAttention
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, HiSparsePageSpec, MambaSpec

import kvd
from kvd.connectors.vllm.compat import CacheGroup
from kvd.connectors.vllm.identity.release import warn_if_unsupported
from kvd.connectors.vllm.settings import Uncacheable
from kvd.connectors.vllm.worker.pages import Position, read_pages
from tests.connectors.vllm.caches.families import (
    Family,
    FlashAttentionBackend,
    attention,
    delta_net,
    qwen3,
)
from tests.connectors.vllm.caches.test_families import hand_off
from tests.connectors.vllm.simulator import PREFILL, text


class FutureBackend(FlashAttentionBackend):
    pass


class OtherBackend(FlashAttentionBackend):
    pass


@dataclass(frozen=True, kw_only=True)
class FutureSpec(AttentionSpec):
    pass


@dataclass(frozen=True, kw_only=True)
class FutureStateSpec(MambaSpec):
    pass


class FutureManager(FullAttentionManager):
    pass


def changed(layer, config, spec=None, manager=None):
    found = layer.get_kv_cache_config(config)
    if spec:
        values = {field.name: getattr(found.spec, field.name) for field in fields(found.spec)}
        found = replace(found, spec=spec(**values))
    found = manager.layer_config(found.spec) if manager else found
    layer.get_kv_cache_config = lambda _: found
    return layer


def future(**changes):
    def layer(config, number, name):
        yield name, changed(attention(config, name), config, **changes)

    return Family(layer, kv_heads=8)


def future_state(config, number, name):
    if number:
        yield name, attention(config, name)
    else:
        yield name, changed(delta_net(config, 2), config, FutureStateSpec)


UNKNOWN = {
    f"how {__name__}.FutureBackend packs": qwen3(backend=FutureBackend),
    "FutureSpec": future(spec=FutureSpec),
    "FutureStateSpec": Family(future_state, kv_heads=8, block_size=128),
}


@pytest.mark.parametrize("what", UNKNOWN)
def test_unknown_pages_are_shared_with_the_same_release_and_split(start, logged, monkeypatch, what):
    family, prompt = UNKNOWN[what], text(300)
    with start(family, tp=2) as first, start(family, tp=2) as same:
        assert f"kvd does not know {what}" in logged.text
        first.run(prompt)
        assert same.run(prompt)[0] == 256
        assert hand_off(first, same, text(300)) == 299
    for split in {"tp": 1}, {"tp": 2, "pp": 2}:
        with start(family, **split) as other:
            assert other.run(prompt)[0] == 0
    monkeypatch.setattr(vllm, "__version__", "0.35.1")
    with start(family, tp=2) as newer:
        assert newer.run(prompt)[0] == 0


def test_an_unsupported_release_is_logged(start, logged, monkeypatch):
    for version in "0.27.1", "0.28.0", "0.29.0", "0.32.1+cu130", "0.33.0", "0.36.0", "0.1.dev7":
        monkeypatch.setattr(vllm, "__version__", version)
        warn_if_unsupported()
    monkeypatch.setattr(vllm, "__version__", "0.30.0rc1")
    with start(qwen3()):
        warned = re.findall(r"does not support vLLM (\S+):", logged.text)
    assert warned == ["0.27.1", "0.29.0", "0.32.1+cu130", "0.30.0rc1"]


def test_two_unknown_back_ends_do_not_share(start):
    prompt = text(300)
    for backend in FutureBackend, OtherBackend, FlashAttentionBackend:
        with start(qwen3(backend=backend)) as engine:
            assert engine.run(prompt)[0] == 0


def test_under_an_unknown_manager_an_engine_runs_uncached(start, logged, large_daemon):
    prompt = text(300)
    with start(future(manager=FutureManager)) as engine:
        assert engine.run(prompt, params=PREFILL) == engine.run(prompt) == (0, None)
    assert "runs uncached" in logged.text
    assert "from which blocks FutureManager resumes" in logged.text
    assert large_daemon.metric("kvd_pool_blocks") == 0


@pytest.mark.parametrize("role", ["kv_producer", "kv_consumer"])
def test_under_an_unknown_manager_a_hand_off_role_is_refused(start, role):
    with pytest.raises(kvd.InvalidRequest, match=f"{role}.*FutureManager"):
        start(future(manager=FutureManager), role)


def test_a_page_type_that_lays_itself_out_is_uncacheable():
    group = CacheGroup({"pages": HiSparsePageSpec(block_size=64, page_size=512)}, 64)
    with pytest.raises(Uncacheable, match="HiSparsePageSpec lays out its own pages"):
        read_pages([group], {"pages": torch.zeros(4096)}, {}, Position((0, 1), (0, 1), 1, 1, 1))


def test_cross_attention_is_refused(start):
    with pytest.raises(kvd.InvalidRequest, match="encoder-decoder"):
        start(qwen3(cls=CrossAttention))
