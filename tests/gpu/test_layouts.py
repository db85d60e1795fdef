"""The layout and topology tests, on CUDA tensors."""

import pytest

from tests import oracle
from tests.copy.cuda.workers import llama, llama_kv
from tests.end_to_end.test_any_topology import round_trip
from tests.end_to_end.test_geometry import *  # noqa: F403


@pytest.mark.parametrize("seed", range(40))
def test_any_topology(client, name, seed):
    round_trip(client, name, seed)


@pytest.mark.parametrize(
    ("writes", "tp", "reads"),
    [("KBNHD", 1, "BHKND"), ("BLHKND", 1, "KBNHD"), ("KBNHD", 2, "KBHND")],
)
def test_many_batches_over_several_pinned_chunks(client, name, writes, tp, reads):
    model, kv = llama(name, 3), llama_kv(1100, 3)
    oracle.put_all(client, oracle.deployment(model, tp, layout=writes, page_count=1200), kv)
    assert oracle.all_read(client, oracle.deployment(model, layout=reads, page_count=1200), kv)
