"""Recurrent state across TP, in vLLM's own layers at the sizes of real models.

A state follows its layer's weights. So each rank's layer loads weights that are the numbers of the
model's channels and heads, and those tell which part of one whole state the rank should hold.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.v1.kv_cache_interface import MambaSpec

import kvd
from kvd.connectors.vllm.compat import CacheGroup
from kvd.connectors.vllm.messages import Copy, Load, Rank, Step
from kvd.connectors.vllm.plan import make_plan
from kvd.connectors.vllm.settings import Settings
from kvd.connectors.vllm.worker import states
from kvd.connectors.vllm.worker.pages import Position, layer_notes, read_pages
from kvd.connectors.vllm.worker.worker import Worker
from tests import released
from tests.daemons import Daemon, wait_until

HIDDEN = 16  # a state does not depend on it
LAYERS = (0, 5)


def load(parameter, numbers, *shard):
    """Loads a checkpoint's tensor whose rows hold these numbers."""
    whole = numbers.float().view(-1, *[1] * (parameter.ndim - 1)).expand(-1, *parameter.shape[1:])
    parameter.weight_loader(parameter, whole, *shard)


def mamba2(config, prefix, heads, head_dim, groups, state):
    inner = heads * head_dim
    layer = MambaMixer2(
        *(HIDDEN, state, 4, inner, True, False, groups, heads, head_dim),
        model_config=config.model_config,
        cache_config=config.cache_config,
        prefix=prefix,
    )
    load(layer.conv1d.bias, torch.arange(inner + 2 * groups * state))
    load(layer.dt_bias, torch.arange(heads))
    return layer, layer.conv1d.bias, layer.dt_bias


def gated_delta_net(config, prefix, shapes):
    layer = QwenGatedDeltaNetAttention(shapes, config, prefix)
    load(layer.conv1d.weight, torch.arange(layer.conv_dim))
    load(layer.dt_bias, torch.arange(layer.num_v_heads))
    return layer, layer.conv1d.weight[:, 0, 0], layer.dt_bias


def kimi_delta(config, prefix):
    sizes = {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4}
    shapes = SimpleNamespace(
        linear_attn_config=sizes, hidden_size=HIDDEN, hidden_act="silu", rms_norm_eps=1e-5
    )
    layer = KimiGatedDeltaNetAttention(shapes, config, prefix)
    for projection, channels in enumerate(torch.arange(3 * 32 * 128).chunk(3)):
        load(layer.conv1d.weight, channels, projection)
    load(layer.A_log, torch.arange(32))
    return layer, layer.conv1d.weight[:, 0, 0], layer.A_log


MODELS = {
    # The defaults of transformers' classes are Qwen3-Next-80B-A3B's and Qwen3.5-35B-A3B's.
    "Qwen3-Next": partial(gated_delta_net, shapes=hf.Qwen3NextConfig(hidden_size=HIDDEN)),
    "Qwen3.5": partial(gated_delta_net, shapes=hf.Qwen3_5MoeTextConfig(hidden_size=HIDDEN)),
    "Kimi-Linear": kimi_delta,
    # At TP8 each rank has a group of its own, in the shapes that a copy of Bamba's one would have.
    "Nemotron-3-Nano": partial(mamba2, heads=64, head_dim=64, groups=8, state=128),
    "Bamba": partial(mamba2, heads=128, head_dim=64, groups=1, state=128),
}


def truth(number, rows, size, dtype):
    """These rows of one of the model's whole states. Each has random bits of its own."""
    bits = {2: torch.int16, 4: torch.int32}[dtype.itemsize]
    index = rows.detach().long()[:, None] * size + torch.arange(size) + (number << 24)
    return (index * 2654435761 >> 13).to(bits)


class StateRank:
    """One rank's recurrent layers, with pages that are padded as a hybrid model's are."""

    def __init__(self, build, tp, drafts=0, alignment=1, by_head=True, **changes):
        config = VllmConfig()
        config.cache_config.mamba_ssm_cache_dtype = "float32"
        config.model_config = SimpleNamespace(
            dtype=torch.bfloat16, hf_text_config=SimpleNamespace(), get_mamba_chunk_size=lambda: 64
        )
        self.layers, self.shards, tensors, specs = {}, {}, {}, {}
        for number in LAYERS:
            name = f"model.layers.{number}.mixer"
            with pytest.MonkeyPatch.context() as patch, set_current_vllm_config(config):
                group = SimpleNamespace(rank_in_group=tp[0], world_size=tp[1])
                patch.setattr(parallel_state, "_TP", group)
                layer, *self.shards[number] = build(config, name)
                layer.num_spec, layer.state_alignment = drafts, alignment
                specs[name] = spec = MambaSpec(
                    shapes=tuple(layer.get_state_shape()),
                    dtypes=layer.get_state_dtype(),
                    state_alignment=alignment,
                    block_size=128,
                    **changes,
                )
                size = spec.page_size_bytes
                memory = kvd.shared_empty((3, 1, 1, size + 64 * tp[1]), dtype=torch.int8).zero_()
                tensors[name] = memory[..., :size]
                layer.bind_kv_cache(tensors[name])
            self.layers[name] = layer
        self.tensors = tensors
        self.groups = groups = [CacheGroup(specs, 128, state=True)]
        position = Position(tp, (0, 1), 1, 1, 8, state_by_head=by_head)
        self.pages = read_pages(groups, tensors, self.layers, position)
        self.notes = layer_notes(groups, self.layers)

    def states(self, page):
        """Each state in a page as [channel or head, ...] of bits, with what it should hold."""
        for number, layer in zip(LAYERS, self.layers.values(), strict=True):
            conv, recurrent = (state[page] for state in layer.kv_cache)
            conv = conv if mamba_utils.is_conv_state_dim_first() else conv.T
            for state, rows in zip((conv, recurrent.flatten(1)), self.shards[number], strict=True):
                expected = truth(number, rows, state.shape[1], state.dtype)
                yield state.view(expected.dtype), expected


def plan_of(ranks, name, settings):
    described = [
        Rank(number, settings.node(), [pages.part for pages in rank.pages], rank.notes)
        for number, rank in enumerate(ranks)
    ]
    return make_plan(name, described, settings, True)


def copy(verb, ranks, socket, name):
    settings = Settings(socket)
    plan = plan_of(ranks, name, settings)
    for number, rank in enumerate(ranks):
        worker = Worker(settings, number, rank.pages, zeroes=False)
        if verb == "save":
            for state, expected in rank.states(2):
                state.copy_(expected)
            worker.start_loads(Step(plan))
            worker.start_saves(Step(saves={0: [Copy(0, [b"key"], [2])]}))
            assert wait_until(worker.report).saves == [(0, True)]
        else:
            worker.start_loads(Step(plan, loads={"r": Load([Copy(0, [b"key"], [1])], [1])}))
            assert wait_until(worker.ended_loads) == {"r": []}
            assert all(torch.equal(*pair) for pair in rank.states(1))
            assert not any(tensor[::2].any() for tensor in rank.tensors.values())
        worker.detach()
        worker.close()


def engine(build, size, **keywords):
    return [StateRank(build, (rank, size), **keywords) for rank in range(size)]


@pytest.fixture(params=["SD", "DS"])
def conv_layout(request, monkeypatch):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", request.param)
    mamba_utils.get_conv_state_layout.cache_clear()
    yield
    mamba_utils.get_conv_state_layout.cache_clear()


@pytest.mark.parametrize("model", MODELS)
def test_a_state_crosses_tp(daemon, request, conv_layout, model):
    for writers, readers in (8, 1), (2, 4):
        name = f"{request.node.name} {writers}"
        copy("save", engine(MODELS[model], writers), daemon.socket, name)
        copy("load", engine(MODELS[model], readers), daemon.socket, name)


@pytest.mark.parametrize("model", ["Qwen3-Next", "Bamba"])
def test_with_slots_for_draft_tokens(daemon, request, conv_layout, model):
    for verb, size in ("save", 1), ("load", 2):
        # No real alignment leaves a gap between the states at these sizes.
        ranks = engine(MODELS[model], size, drafts=2, alignment=3 * 64)
        copy(verb, ranks, daemon.socket, request.node.name)


def unknown(config, prefix, heads=8):
    layer, *shards = mamba2(config, prefix, heads, 16, 2, 16)
    layer.__class__ = type("NewMixer", (MambaMixer2,), {})
    return layer, *shards


def test_an_unknown_layer_is_shared_at_equal_tp_only(daemon, request, monkeypatch):
    warnings = []
    monkeypatch.setattr(states.log, "warning", lambda text, *args: warnings.append(text % args))
    states._say_what_is_shared.cache_clear()
    for verb in "save", "load":
        copy(verb, engine(unknown, 2), daemon.socket, request.node.name)
    one, two = (plan_of(engine(unknown, size), "m", Settings(daemon.socket)) for size in (1, 2))
    assert one.model != two.model
    (warning,) = warnings
    assert "same TP" in warning and "NewMixer" in warning


def replicas(size, by_head=True):
    """Layers that are built whole on every rank, as Zaya's and Qwen4's PLE layers are."""
    ranks = [StateRank(unknown, (0, 1), tp_replicated=True) for _ in range(size)]
    for number, rank in enumerate(ranks):
        position = Position((number, size), (0, 1), 1, 1, 8, state_by_head=by_head)
        rank.pages = read_pages(rank.groups, rank.tensors, rank.layers, position)
    return ranks


def test_a_replicated_state_is_stored_once_for_any_tp(daemon, request):
    before, writers = daemon.status().pool.stored_bytes, replicas(4)
    copy("save", writers, daemon.socket, request.node.name)
    once = sum(tensor[0].numel() for tensor in writers[0].tensors.values())
    assert once <= daemon.status().pool.stored_bytes - before < 2 * once
    copy("load", replicas(2), daemon.socket, request.node.name)


def test_whole_pages_of_one_size_and_another_make_up_are_not_shared(daemon, monkeypatch):
    models = set()
    for order, alignment in ("SD", 1), ("DS", 1), ("SD", 2):
        for module in states, mamba_utils:
            monkeypatch.setattr(module, "get_conv_state_layout", partial(str, order))
        ranks = engine(unknown, 1, alignment=alignment)
        models.add(plan_of(ranks, "m", Settings(daemon.socket)).model)
    assert len(models) == 3


def test_the_released_daemon_keeps_a_page_for_each_rank(daemon, tmp_path):
    with Daemon(prefix=released.prefix()) as old:
        sockets = old.socket, daemon.socket, str(tmp_path / "absent")
        answers = [states.daemon_deals_heads(Settings(socket, timeout=60)) for socket in sockets]
        assert answers == [False, True, True]
        for verb in "save", "load":
            copy(verb, engine(MODELS["Qwen3-Next"], 2, by_head=False), old.socket, "dealt")
            copy(verb, replicas(2, by_head=False), old.socket, "replicated")
