"""Real engines of different TP that share a hybrid model's recurrent state.

The CPU build has no kernels for delta nets, so only worker/test_states.py covers those.
"""

from functools import partial

import pytest

from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.connectors.vllm.scheduler.test_handoff import check_handoff
from tests.connectors.vllm.test_gate import check, write

CASES = {
    # Every rank has a copy of its one group of B and C.
    "mamba": (3, {}),
    # Left alone, vLLM gives this model blocks of 256 tokens at TP1, and of 128 at TP2.
    "nemotron": (2, {"block_size": 256, "env": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}}),
}


@pytest.mark.parametrize("family", CASES)
def test_reuse_and_handoff(start_engine, daemon, prompt, family):
    ranks, args = CASES[family]
    expected, config = partial(greedy, family=family), kvd_config(daemon.socket)
    with (
        start_engine(config, family, **args) as one,
        start_engine(config, family, tensor_parallel_size=ranks, **args) as many,
    ):
        check(many, *write(one, prompt, expected), expected)
        check_handoff(many, one, prompt, [390], expected)
        assert "is shared across TP" in many.log.read_text()
