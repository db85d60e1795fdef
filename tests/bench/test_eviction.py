"""`kvd bench eviction`, and the workloads that it generates."""

import argparse

import pytest

import kvd
from kvd.bench import eviction, trace
from kvd.bench.workloads import WORKLOADS, generate
from kvd.cli import bench


def command(*words):
    parser = argparse.ArgumentParser(exit_on_error=False)
    bench.add_arguments(parser)
    return parser.parse_args(words)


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


def test_the_seed_and_the_kind_of_put_reach_the_replay(monkeypatch, capsys):
    calls = []
    monkeypatch.setattr(trace, "compare", lambda *it: calls.append(it) or trace.Row(8, 0, 0, 0))
    monkeypatch.setattr(eviction, "WORKLOADS", ["recent"])
    bench.run(command("eviction", "--pool-blocks", "8", "--seed", "7", "--plain-puts"))
    assert calls == [(generate("recent", 8, 4000, seed=7), 8, True)]
    assert capsys.readouterr().err == "workload 1 of 1: recent\n"


@pytest.mark.parametrize("words", [["--seed", "1"], ["--plain-puts"], ["fleet", "--plain-puts"]])
def test_a_flag_that_would_do_nothing_is_refused(words):
    with pytest.raises(kvd.InvalidRequest, match="`eviction`"):
        bench.run(command(*words))


def test_a_comma_inside_a_size_is_refused_and_one_that_may_be_is_pointed_out(capsys):
    for sizes in "2,048", "512,4,096", "1,000,000":
        with pytest.raises(argparse.ArgumentError, match="comma inside a number; commas part"):
            command("--pool-blocks", sizes)
    assert command("--pool-blocks", "256,512,1024").pool_blocks == [256, 512, 1024]
    assert not capsys.readouterr().err
    assert command("--pool-blocks", "16,384").pool_blocks == [16, 384]
    assert "taking 16,384 as 2 pools" in capsys.readouterr().err
