"""Layers that SGLang runs rightly only on a GPU, in plain torch. The pools are SGLang's own."""

import sys
from unittest import mock

import torch
from torch.nn.functional import conv1d, silu, softplus
from transformers import DeepseekV2Config


def windows():
    """SGLang's torch_native writes a window's rows at their own slots, and reads them at others."""
    from sglang.srt.layers.attention import torch_native_backend as module

    def translating(run):
        def attend(backend, query, output, keys, values, slots, *args, **kwargs):
            if kwargs["sliding_window_size"]:
                slots = backend.pool.full_to_swa_index_mapping[slots]
            return run(backend, query, output, keys, values, slots, *args, **kwargs)

        return attend

    base = module.TorchNativeAttnBackend

    class Translating(base):
        _run_sdpa_forward_extend = translating(base._run_sdpa_forward_extend)
        _run_sdpa_forward_decode = translating(base._run_sdpa_forward_decode)

        def __init__(self, runner):
            super().__init__(runner)
            self.pool = runner.token_to_kv_pool

    module.TorchNativeAttnBackend = Translating
    _untie_gemma()


def exaone():
    """SGLang's Gemma has no PP. For Exaone, it asks for a back end that reads windows rightly."""
    from sglang.srt.arg_groups import model_hook

    view = model_hook.resolved_view

    class AsIfTriton:
        attention_backend = "triton"

        def __init__(self, args):
            self._view = view(args)

        def __getattr__(self, name):
            return getattr(self._view, name)

    model_hook.resolved_view = AsIfTriton
    windows()


def _untie_gemma():
    """SGLang takes Gemma's embeddings as its head. Random ones would only repeat one token."""
    from sglang.srt.models.gemma3_causal import Gemma3ForCausalLM

    load = Gemma3ForCausalLM.load_weights

    def load_weights(model, weights):
        weights = dict(weights)
        model.lm_head.weight.data = weights["lm_head.weight"].clone()  # whole, as the embeddings
        model.logits_processor.register_forward_pre_hook(
            lambda _, args: (*args[:2], model.lm_head, *args[3:])
        )
        return load(model, weights.items())

    Gemma3ForCausalLM.load_weights = load_weights


def adapters():
    """SGLang's adapters pin their tables, which takes a GPU."""

    def unpinned(make):
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def images():
    _name_kernels()
    adapters()


def data_parallel():
    """It pads batches with a length that SGLang's torch_native does not name."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1


def latents():
    """On a CPU, SGLang has only DeepSeek's own RoPE for these models."""
    from sglang.srt.layers.rotary_embedding import get_rope
    from sglang.srt.models import deepseek_v2

    deepseek_v2.get_rope_wrapper = lambda *args, device, **kwargs: get_rope(*args, **kwargs)
    # torch_native attends to what the pool holds, which is the latent.
    absorbed = deepseek_v2.AttnForwardMethod.MLA
    deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: absorbed
    DeepseekV2Config.moe_layer_freq = 1  # DeepSeek's own config.json has it


def fp8():
    """SGLang's CPU kernels lack this type, but torch_native casts it."""
    from sglang.srt.mem_cache import kv_cache_dtype

    kv_cache_dtype.current_platform = mock.Mock(wraps=kv_cache_dtype.current_platform)
    kv_cache_dtype.current_platform.is_cpu.return_value = False


def _name_kernels():
    """SGLang takes these by name, for other models than those that run here."""
    import sgl_kernel

    sys.modules["sgl_kernel.mamba"] = torch.ops.sgl_kernel = sgl_kernel


def mamba():
    _name_kernels()
    from sglang.srt.layers.attention.mamba.mamba import MambaMixer2

    MambaMixer2.forward = _forward
    _track_states()


def _track_states():
    """The strategy extra_buffer copies states aside in the middle of a step, in GPU kernels."""
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.layers.attention import hybrid_linear_attn_backend as module

    def track(conv, states, sources, mask, targets, *_, **__):
        for pool in conv, states:
            pool[targets[mask]] = pool[sources[mask]]

    forward = module.Mamba2AttnBackend.forward

    def with_batch(backend, mixer, *args, forward_batch, **kwargs):
        mixer.batch = forward_batch
        return forward(backend, mixer, *args, forward_batch=forward_batch, **kwargs)

    torch.Tensor.pin_memory = lambda tensor: tensor
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    module.track_mamba_states_if_needed, module.Mamba2AttnBackend.forward = track, with_batch


def _forward(mixer, *, hidden_states, output, layer_cache, metadata, **_):
    whole = mixer.intermediate_size, mixer.num_heads, mixer.groups_ssm_state_size, mixer.conv_dim
    inner, heads, shared, width = (size // mixer.tp_size for size in whole)
    gate, mixed, steps = mixer.in_proj(hidden_states)[0].split([inner, width, heads], -1)
    steps = softplus(steps + mixer.dt_bias)
    starts, rows = metadata.query_start_loc.tolist(), []
    for number, slot in enumerate(metadata.mamba_cache_indices.tolist()):
        conv, state = layer_cache.conv[0][slot], layer_cache.temporal[slot]
        if number < metadata.num_prefills and not _resumes(metadata, number):
            conv.zero_(), state.zero_()
        span = slice(starts[number], starts[number + 1])
        seen = torch.cat([conv.to(mixed.dtype), mixed[span].T], 1)
        conv.copy_(seen[:, -conv.shape[1] :])
        out = silu(conv1d(seen, mixer.conv1d.weight, mixer.conv1d.bias, groups=len(seen))).T
        tracked = _tracked(mixer.batch, number) if number < metadata.num_prefills else None
        tokens = zip(*out.split([inner, shared, shared], -1), steps[span], strict=True)
        for count, (x, b, c, step) in enumerate(tokens, 1):
            x, step = x.view(heads, -1), step[:, None, None]
            b, c = (_for_each_head(groups, state) for groups in (b, c))
            state.mul_((step * mixer.A[:, None, None]).exp()).add_(step * x[..., None] * b)
            rows.append(((state * c).sum(-1) + mixer.D[:, None] * x).flatten())
            if count == tracked:
                aside = mixer.batch.mamba_track_indices[number]
                layer_cache.conv[0][aside] = seen[:, count : count + conv.shape[1]]
                layer_cache.temporal[aside] = state
    result = mixer.out_proj(mixer.norm.forward_native(torch.stack(rows), gate))[0]
    return result if output is None else output.copy_(result), None, None


def _for_each_head(groups, state):
    groups = groups.view(-1, 1, state.shape[-1])
    return groups.repeat_interleave(len(state) // len(groups), 0)


def _tracked(batch, number):
    """After how many of its new tokens a request's state is to be copied aside."""
    if batch.mamba_track_mask is not None and batch.mamba_track_mask[number]:
        return int(batch.mamba_track_aligned_lens()[number])
    return None


def _resumes(metadata, number):
    known = metadata.mixed_metadata.has_initial_states
    return known is not None and bool(known[number])
