"""The two engines. Each runs in a process of its own, and plays all of its ranks."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import kvd
from kvd.bench.demo.llm import NAME, Answer, Llm

_LAYERS, _HEADS, _DIM, _BLOCK = 30, 3, 64, 64
_MODEL = kvd.Model(
    NAME, block_tokens=_BLOCK, layers=_LAYERS, kv_heads=_HEADS, head_dim=_DIM, dtype=torch.float32
)


class Outcome(NamedTuple):
    without_kvd: Answer
    with_kvd: Answer
    loaded_tokens: int


def _blocks(prompt: list[int]) -> tuple[list[bytes], int, int | None]:
    """Keys, tokens and tail of all but the last token, whose logits decode needs."""
    tokens = len(prompt) - 1
    return _MODEL.keys(prompt[:tokens], partial=True), tokens, tokens % _BLOCK or None


def prefill(socket: str, days: int, spoil: Callable[[torch.Tensor], torch.Tensor] | None) -> str:
    """As TP3, with 16-token NHD pages. Returns the ticket."""
    llm = Llm()
    prompt = llm.prompt(days)
    keys, tokens, tail = _blocks(prompt)
    print(f"prefill: computing {tokens} tokens", flush=True)
    kv = llm.prefill(prompt[:tokens])
    kv = spoil(kv) if spoil else kv
    pages = -(-tokens // 16)
    with kvd.connect(socket) as client:
        for rank in range(_HEADS):
            tensor = kvd.shared_empty((_LAYERS, 2, pages, 16, 1, _DIM), dtype=torch.float32)
            tensor.view(_LAYERS, 2, -1, _DIM)[:, :, :tokens] = kv[:, :, rank]
            shard = kvd.Shard(tp=(rank, _HEADS))
            cache = client.attach(_MODEL, list(tensor), layout="KBNHD", shard=shard)
            cache.put(keys, range(pages), tail=tail).result()
        print(f"prefill: put {len(keys)} blocks as TP3, from 16-token NHD pages", flush=True)
        return client.lease(_MODEL, keys, ttl=3600).ticket


def decode(socket: str, days: int, ticket: str) -> Outcome:
    """As PP2, with 32-token HND pages."""
    llm = Llm()
    prompt = llm.prompt(days)
    keys, tokens, tail = _blocks(prompt)
    llm.prefill(prompt[:8])  # so that neither run pays for the first call
    print("decode: answering without kvd", flush=True)
    without_kvd = llm.answer(prompt, time.perf_counter())

    print("decode: pulling, and getting as PP2, into 32-token HND pages", flush=True)
    pages = -(-tokens // 32)
    tensor = kvd.shared_empty((_LAYERS, 2, pages, _HEADS, 32, _DIM), dtype=torch.float32).zero_()
    with kvd.connect(socket) as client:
        stages = [
            client.attach(
                _MODEL, [tensor[i] for i in layers], layout="KBHND", shard=kvd.Shard(layers=layers)
            )
            for layers in (range(17), range(17, _LAYERS))
        ]
        started = time.perf_counter()
        with client.pull(_MODEL, keys, ticket).result():
            for future in [stage.get(keys, range(pages), tail=tail) for stage in stages]:
                future.result()
        kv = tensor.transpose(2, 3).flatten(3, 4)[:, :, :, :tokens]
        with_kvd = llm.answer(prompt[tokens:], started, kv)
        client.release(ticket)
    return Outcome(without_kvd, with_kvd, tokens)
