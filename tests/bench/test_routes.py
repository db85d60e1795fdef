"""vLLM's default pages go by plain DMA, each page of a layer as one run."""

import json

import pytest
import torch

import kvd
from kvd.bench import routes
from kvd.client.tensors import Pages
from tests.daemon.helpers import run_kvd

TPS = (1, 2, 4, 8)


def test_the_command_gives_a_route_for_each_default():
    done = run_kvd("bench", "routes", "--json")
    found = {row["name"]: (row["route"], row["run_bytes"]) for row in json.loads(done.stdout)}
    for dtype, size in (("bf16", 2), ("fp8", 1)):
        for tp in TPS:
            assert found[f"{dtype}, TP{tp}"] == ("dma", 64 * (8 // tp) * 2 * 128 * size)
        assert found[f"MLA, {dtype}, TP8"] == ("dma", 64 * 576 * size)
    assert found["bf16, TP1, LBNHC"] == ("dma", 64 * 8 * 2 * 128 * 2)
    assert found["fp8, TP8, BLHNC"] == ("dma", 32 * 64 * 2 * 128)
    assert found["bf16, TP1 to bf16, TP8"] == found["bf16, TP8 to bf16, TP1"] == ("dma", 32 << 10)
    assert found["bf16, TP1, LBNHC to bf16, TP2"][0] == "dma-bounce"


@pytest.mark.parametrize("tp", TPS)
@pytest.mark.parametrize("layout", ["BHNKD", "BNHKD"])
def test_the_routes_hold_when_rows_are_named_as_planes(layout, tp):
    model = kvd.Model("m", block_tokens=128, layers=2, kv_heads=8, head_dim=128, dtype=torch.half)
    sizes = {"B": 3, "H": 8 // tp, "N": 64, "K": 2, "D": 128}
    tensors = [torch.empty([sizes[axis] for axis in layout], dtype=torch.half) for _ in range(2)]
    worker = Pages(model, None, kvd.Shard(tp=(0, tp)), layout, tensors).layout
    assert routes.route_taken(routes.moves_between([worker], worker)) == ("dma", (256 << 10) // tp)
