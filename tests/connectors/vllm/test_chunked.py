"""Llama 4's chunked attention in the real engine. Its chunks of 192 tokens end inside keys."""

from functools import partial

import pytest

from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.connectors.vllm.scheduler.test_handoff import check_handoff
from tests.connectors.vllm.test_gate import check, write

expected = partial(greedy, family="chunked")


@pytest.mark.parametrize("drops_chunks", ["1", "0"])
def test_reuse_and_hand_off(start_engine, daemon, prompt, drops_chunks):
    env = {"VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": drops_chunks}
    args = {"env": env, "block_size": 32, "max_num_batched_tokens": 200}
    with start_engine(kvd_config(daemon.socket), "chunked", **args) as engine:
        check(engine, *write(engine, prompt, expected), expected)
        windows = {group.window for group in engine.stored_model().groups.values()}
        assert windows == ({None, 192} if drops_chunks == "1" else {None})
        # Decode begins a chunk, or goes on with one.
        check_handoff(engine, engine, prompt, [385, 500], expected)
