"""`kvd bench --trace`: its daemon, its baselines and its errors."""

import functools
import gzip
import itertools
import json
import random

import pytest

import kvd
from kvd.bench import trace
from kvd.bench.trace_baselines import lru_hits, optimal_hits, s3_fifo_hits, slru_hits


def test_a_trace_is_replayed_through_a_daemon(tmp_path):
    """A shared prefix comes back after each scan; the last prompt is longer than the pool."""
    ids, requests = itertools.count(), []
    shared = [f"shared-{i}" for i in range(16)]
    for _ in range(3):
        requests += [shared] * 3 + [list(itertools.islice(ids, 16)) for _ in range(5)]
    requests += [[], list(itertools.islice(ids, 116))]
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps({"hash_ids": one}) + "\n\n" for one in requests))
    rows = trace.run(str(path), [64])
    every = 8 * 16 / 500
    assert rows == [
        trace.Row(64, every, lru=6 * 16 / 500, optimum=every, slru=every, s3_fifo=every)
    ]
    line = " ".join(trace.table(rows).splitlines()[1].split())
    assert line == "64 0.256 0.192 0.256 0.256 0.256 1.33x 1.00x"


def test_a_disk_brings_back_what_the_pool_has_lost_and_holds_just_its_size(tmp_path):
    """Sixteen prompts fill the disk exactly, and come twice."""
    requests = [list(range(start, start + 16)) for start in range(0, 256, 16)] * 2
    assert trace.replay(requests, 32, 256, tmp_path) == 256
    assert (tmp_path / "data").stat().st_size == 256 * 4096
    lines = trace.disk_table([trace.DiskRow(32, 256, 0.45, 0.1, 0.5)]).splitlines()
    assert lines[1].split() == ["32", "256", "0.450", "0.100", "0.500", "0.90x"]


@pytest.mark.parametrize(
    ("blocks", "hits"),
    [
        # One hit carries a block through a scan.
        ([0, 0, *range(1, 21), 0], (1, 2, 2)),
        # So does a ghost. S3-FIFO has them for 9 blocks, and its first block never spills to main.
        ([0, *range(1, 13), 0, *range(20, 40), 0], (0, 1, 1)),
        ([0, *range(1, 31), 0, *range(40, 60), 0], (0, 1, 0)),
        # Nine of a loop's blocks spill to S3-FIFO's main queue, and stay there.
        ([*range(100)] * 2, (0, 0, 9)),
    ],
)
def test_the_rivals_on_cases_worked_by_hand(blocks, hits):
    requests = [[block] for block in blocks]
    assert tuple(rival(requests, 10) for rival in (lru_hits, slru_hits, s3_fifo_hits)) == hits


@pytest.mark.parametrize("rival", [lru_hits, slru_hits, s3_fifo_hits])
def test_a_rival_drops_the_tail_first_and_hits_only_a_prefix(rival):
    assert rival([[*range(10)], [*range(10, 14)], [*range(10)]], 10) >= 6
    assert rival([[0, 1, 2], [3, 1, 2]], 10) == 0


@pytest.mark.parametrize("seed", range(10))
def test_the_optimum_equals_a_search_of_all_choices(seed):
    rng, pool = random.Random(seed), 3
    paths = ["".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(9)]
    requests = [[int("1" + p[: i + 1], 16) for i in range(len(p))] for p in paths]

    @functools.cache
    def best(number, cached):
        if number == len(requests):
            return 0
        hits = len(list(itertools.takewhile(cached.__contains__, requests[number])))
        seen = sorted({*cached, *requests[number]})
        choices = itertools.combinations(seen, min(pool, len(seen)))
        return hits + max(best(number + 1, kept) for kept in choices)

    assert optimal_hits(requests, pool) == best(0, ())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the trace .* No such file"),
        (b"", "names no blocks"),
        (b'{"hash_ids": []}', "names no blocks"),
        (gzip.compress(b'{"hash_ids": [1]}', mtime=0), "unpack it"),
        (b'{"hash_ids": [1]}\n{"hash_ids": [1,', "line 2, is not JSON"),
        *(('{"hash_ids": [1]}'.encode(f"utf-16-{end}"), "UTF-16.*UTF-8") for end in ("le", "be")),
        (b'{"hash_ids": [1]}\xef\xbb\xbf{"hash_ids": [2]}', "line 1, .* without a line break"),
        (b'{\n  "hash_ids": [1]\n}', "line 1, begins indented JSON"),
        (b'[\n  {"hash_ids": [1]}\n]', "line 1, begins a JSON array"),
        (b'[{"hash_ids": [1]}]', "line 1, begins a JSON array"),
        (b"[1, 2]", "line 1, has no hash_ids"),
        (b'{"input_length": 7}', "line 1, has no hash_ids"),
        (b'{"hash_ids": [1, null]}', "line 1, has no hash_ids list of whole numbers"),
    ],
)
def test_a_bad_trace_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "trace").write_bytes(content)
    with pytest.raises(kvd.InvalidRequest, match=message):
        trace.run(str(tmp_path / "trace"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_traces_that_were_saved_on_windows_and_joined_read_the_same(tmp_path, encoding):
    text = '{"hash_ids": ["ö", 7]}\r\n{"hash_ids": ["ü", "ö"]}\r\n'
    (tmp_path / "trace").write_bytes(text.encode(encoding) * 2)
    assert trace.read(str(tmp_path / "trace")) == [[0, 1], [2, 0]] * 2


def test_a_bad_pool_size_is_explained():
    with pytest.raises(kvd.InvalidRequest, match="size in blocks is 0"):
        trace.run("unread", [0])
