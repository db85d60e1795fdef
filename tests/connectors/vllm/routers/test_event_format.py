"""kvd's `BlockStored` beside the one that vLLM's own block pool makes for the same pages."""

import random

import msgspec
import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from kvd.connectors.common.announcer import Run
from kvd.connectors.common.block_tree import Block
from kvd.connectors.vllm.scheduler.event_format import Prompt, RoutedGroup, stored

HASHED, BLOCKS = 8, 4


def request_of(dice, length, lookahead):
    edges = sorted(dice.sample(range(length), 2 * dice.randrange(4)))
    media = [
        MultiModalFeatureSpec(None, "image", f"at {start}", PlaceholderRange(start, end - start))
        for start, end in zip(edges[::2], edges[1::2], strict=True)
    ]
    return Request(
        "r",
        dice.choices(range(1 << 18), k=length),
        SamplingParams(),
        None,
        mm_features=media,
        lora_request=dice.choice([None, LoRARequest("tuned", 7, "/nowhere")]),
        cache_salt=dice.choice([None, "pepper"]),
        block_hasher=kv_cache_utils.get_request_block_hasher(HASHED, sha256, lookahead),
    )


@pytest.mark.parametrize("lookahead", [0, 1, 3], ids="lookahead {}".format)
def test_any_run_of_pages_is_described_as_vllm_describes_it(lookahead):
    kv_cache_utils.init_none_hash(sha256)
    dice = random.Random(lookahead)
    for _ in range(200):
        span, pages = HASHED * dice.choice([1, 2]), dice.choice([1, 3])
        request = request_of(dice, BLOCKS * pages * span + lookahead, lookahead)
        pool = BlockPool(20, True, HASHED, True, None, lookahead, "CPU")
        first, count = dice.randrange(BLOCKS * pages), BLOCKS * pages
        pool.cache_full_blocks(request, pool.get_new_blocks(count), first, count, span, 2)
        (own,) = pool.take_events()
        own.kv_cache_spec_kind = "full_attention"

        prompt = Prompt(request, pool, pages * span, span)
        indices = range(first // pages, BLOCKS)
        blocks = [Block(b"", None, prompt.hashes(i), prompt.content(i)) for i in indices]
        run = Run(0, own.parent_block_hash, first % pages, blocks)
        ours = stored(run, RoutedGroup(2, "full_attention", None, span))
        assert msgspec.msgpack.encode(ours) == msgspec.msgpack.encode(own)
