"""The pool keeps up with whichever of LRU, segmented LRU and S3-FIFO suits the traffic."""

from kvd.bench.trace_baselines import lru_hits, s3_fifo_hits, slru_hits
from kvd.bench.workloads import generate
from tests.store.eviction.rig import Rig

POOL = 1024


def hits_of(requests, pool, put=Rig.put):
    rig, hits = Rig(pool), 0
    for request in requests:
        keys = [block.to_bytes(8, "little") for block in request]
        hits += rig.lookup(keys)
        put(rig, keys)
    return hits


def test_where_popularity_never_changes_a_small_pool_beats_the_best_rival():
    requests = generate("documents", 512, 2000, seed=1)
    assert hits_of(requests, 512) > max(slru_hits(requests, 512), s3_fifo_hits(requests, 512))


def test_it_is_near_the_best_rival_on_each_workload_and_ahead_of_all_in_sum():
    ours, theirs = [], []
    for name in ("documents", "loop", "shifting", "recent"):
        requests = generate(name, POOL, 800, seed=1)
        ours.append(hits_of(requests, POOL))
        theirs.append([rival(requests, POOL) for rival in (lru_hits, slru_hits, s3_fifo_hits)])
        assert ours[-1] >= 0.97 * max(theirs[-1]), name
    assert sum(ours) > max(map(sum, zip(*theirs, strict=True)))
