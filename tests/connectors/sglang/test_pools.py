"""Pools whose pages kvd cannot read are refused by name. Only a GPU could start them."""

from unittest.mock import MagicMock

import pytest
import torch
from sglang.srt.mem_cache import memory_pool

import kvd
from kvd.connectors.sglang.pools import read_pools


def read(kind):
    pool = object.__new__(getattr(memory_pool, kind))
    tree = MagicMock(**{"token_to_kv_pool_allocator.get_kvcache.return_value": pool})
    return read_pools(tree, MagicMock(), (0, 1))


@pytest.mark.parametrize(
    "kind",
    [
        "DSATokenToKVPool",
        "MiniMaxSparseKVPool",
        "MHATokenToKVPoolFP4",
        "MLATokenToKVPoolFP4",
        "MHATokenToKVPoolMXFP8",
        "PageMajorMHATokenToKVPool",
    ],
)
def test_other_kinds_of_pool(monkeypatch, kind):
    monkeypatch.setattr(getattr(memory_pool, kind), "model_layer_ids", [0], raising=False)
    with pytest.raises(kvd.InvalidRequest, match=f"this model's cache, a {kind};"):
        read(kind)


@pytest.mark.parametrize(
    ("layout", "has_scales", "said"),
    [("vectorized_5d", False, "layout vectorized_5d"), ("nhd", True, "keeps scales")],
)
def test_plain_pools_with_other_pages(monkeypatch, layout, has_scales, said):
    facts = {"model_layer_ids": [0], "is_quantized_kv_cache": has_scales, "page_size": 16}
    for name, value in (facts | {"kv_cache_layout": layout, "dtype": torch.bfloat16}).items():
        monkeypatch.setattr(memory_pool.MHATokenToKVPool, name, value, raising=False)
    monkeypatch.setattr("kvd.connectors.sglang.pools._own", lambda numbers, _: numbers)
    with pytest.raises(kvd.InvalidRequest, match=said):
        read("MHATokenToKVPool")
