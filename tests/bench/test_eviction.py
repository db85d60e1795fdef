"""`kvd bench eviction`, and the workloads that it generates."""

import pytest

from kvd.bench import eviction, trace
from kvd.bench.workloads import WORKLOADS, generate


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_follows_its_seed_and_equal_blocks_mean_an_equal_prefix(name):
    requests, parents = generate(name, 256, 300), {}
    assert requests == generate(name, 256, 300) != generate(name, 256, 300, seed=1)
    for request in requests:
        for parent, block in zip([None, *request], request, strict=False):
            assert parents.setdefault(block, parent) == parent


def test_the_table_has_each_workload_and_pool_and_the_means():
    results = {
        "a": [trace.Row(8, 0.2, 0.1, 0.9, 0.4, 0.3), trace.Row(16, 0.5, 0.0, 0.9, 0.0, 0.0)],
        "b": [trace.Row(8, 0.6, 0.3, 0.7, 0.0, 0.2), trace.Row(16, 0.5, 0.5, 0.9, 0.2, 0.2)],
    }
    assert [" ".join(line.split()) for line in eviction.table(results).splitlines()[1:]] == [
        "a 8 0.200 0.100 0.400 0.300 0.900 2.00x 0.50x",
        "a 16 0.500 0.000 0.000 0.000 0.900 - -",
        "b 8 0.600 0.300 0.000 0.200 0.700 2.00x 2.00x",
        "b 16 0.500 0.500 0.200 0.200 0.900 1.00x 1.00x",
        "mean 8 0.400 0.200 0.200 0.250 0.800 2.00x 1.60x",
        "mean 16 0.500 0.250 0.100 0.100 0.900 2.00x 2.00x",
    ]
