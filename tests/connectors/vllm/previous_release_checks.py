"""The cache groups of vLLM 0.34, in its own classes. test_older_release.py runs these."""

from types import SimpleNamespace

import pytest
import torch
from vllm.v1 import kv_cache_interface as interface

import kvd
from kvd.connectors.vllm.compat import cache_groups

PAGE = {"block_size": 16, "num_kv_heads": 2, "head_size": 64, "dtype": torch.float32}


def groups_of(spec, **group):
    groups = [interface.KVCacheGroupSpec(["layers.0"], spec, **group)]
    return cache_groups(SimpleNamespace(kv_cache_groups=groups))


@pytest.mark.parametrize("sharded", [True, False])
def test_a_group_may_be_whole_on_each_dcp_rank(sharded):
    (group,) = groups_of(interface.FullAttentionSpec(**PAGE, dcp_sharded=sharded))
    assert group.dcp_sharded is sharded


def test_what_is_refused():
    with pytest.raises(kvd.InvalidRequest, match="PrefixLM"):
        groups_of(interface.FullAttentionSpec(**PAGE, non_causal=True))
    with pytest.raises(kvd.InvalidRequest, match="HiSparse"):
        groups_of(interface.MLAAttentionSpec(**PAGE), host_resident=True)
    with pytest.raises(kvd.InvalidRequest, match="SlidingWindowSpec"):
        groups_of(interface.SlidingWindowSpec(**PAGE, sliding_window=64))
