"""The pool keeps up with whichever of LRU, segmented LRU and S3-FIFO suits the traffic."""

from kvd.bench.trace_baselines import lru_hits, s3_fifo_hits, slru_hits
from kvd.bench.workloads import generate
from tests.store.eviction.rig import Rig

POOL = 1024


def test_it_is_near_the_best_rival_on_each_workload_and_ahead_of_all_in_sum():
    ours, theirs = [], []
    for name in ("documents", "loop", "shifting", "recent"):
        requests, rig, hits = generate(name, POOL, 800, seed=1), Rig(POOL), 0
        for request in requests:
            keys = [block.to_bytes(8, "little") for block in request]
            hits += rig.lookup(keys)
            rig.put(keys)
        ours.append(hits)
        theirs.append([rival(requests, POOL) for rival in (lru_hits, slru_hits, s3_fifo_hits)])
        assert ours[-1] >= 0.97 * max(theirs[-1]), name
    assert sum(ours) > max(map(sum, zip(*theirs, strict=True)))
