"""What a cache promises about its futures, on the shared and the staged path."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

import kvd
from kvd.client.paths.staging import Staging
from tests.daemons import Daemon, wait_until
from tests.oracle import Worker, whole_kv

PATHS = pytest.mark.parametrize("memory", ["shared", "cpu"])
MIB = 1 << 20


def model_of(name, dim=8):
    """With dim=1024, a block has 1 MiB."""
    return kvd.Model(name, block_tokens=16, layers=2, kv_heads=4, head_dim=dim, dtype=torch.float32)


@pytest.fixture(scope="module")
def _small():
    with Daemon(pool_size="40MiB") as daemon:
        yield daemon


@pytest.fixture
def small(_small):
    """A client of an empty pool of 40 MiB."""
    _small.clear()
    with kvd.connect(_small.socket, timeout=60) as client:
        yield client


@PATHS
def test_paths_and_empty_requests(client, name, memory):
    cache = Worker(model_of(name), memory=memory).attach(client)
    assert cache.path == {"shared": "shared", "cpu": "staged"}[memory]
    assert cache.put([], []).result() is cache.get([], []).result() is None
    assert client.lookup(model_of(name), []) == client.lease(model_of(name), []).count == 0


@PATHS
def test_a_miss_loads_the_leading_keys_and_no_others(client, name, memory):
    worker, kv = (
        Worker(model_of(name, 1024), page_count=40, memory=memory),
        whole_kv(2, 640, 4, 1024),
    )
    keys = worker.model.keys(range(640))
    worker.fill(kv, range(40))
    present = [i for i in range(40) if i != 19]
    worker.attach(client).put([keys[i] for i in present], present).result()
    worker.blank()
    with pytest.raises(kvd.Miss, match="key 19 of 40") as miss:
        worker.cache.get(keys, range(39, -1, -1)).result()
    assert miss.value.loaded == 19
    assert worker.holds(kv[:, :, : 19 * 16], range(39, 20, -1))


def test_a_key_twice_in_a_put_is_stored_from_its_first_page(client, name):
    worker, kv = Worker(model_of(name)), whole_kv(2, 48, 4, 8)
    worker.fill(kv, [0, 1, 2])
    worker.attach(client).put([b"a", b"b", b"a"], [0, 1, 2]).result()
    worker.blank()
    worker.cache.get([b"a", b"b"], [5, 6]).result()
    assert worker.holds(kv[:, :, :32], [5, 6])


@PATHS
def test_a_put_larger_than_the_pool_keeps_its_head(small, name, memory):
    worker = Worker(model_of(name, 1024), page_count=20, memory=memory)
    keys = worker.model.keys(range(16 * 70))
    with pytest.raises(kvd.PoolFull, match="only 40 of 70") as full:
        worker.attach(small).put(keys, [i % 20 for i in range(70)]).result()
    assert full.value.stored == small.lookup(worker.model, keys) == 40


def test_a_burst_of_puts_larger_than_the_pool_succeeds(small, name):
    cache = Worker(model_of(name, 1024), page_count=1).attach(small)
    futures = [cache.put([bytes([i, j]) for j in range(15)], [0] * 15) for i in range(8)]
    assert [future.exception() for future in futures] == [None] * 8


def test_a_later_rank_completes_the_head_of_a_chain_that_does_not_fit(small, name):
    model = model_of(name, 1024)
    first, second = (Worker(model, shard=kvd.Shard(tp=(r, 2)), page_count=1) for r in range(2))
    keys = model.keys(range(16 * 80))
    first.attach(small).put(keys, [0] * 80).result()
    with pytest.raises(kvd.PoolFull) as full:
        second.attach(small).put(keys, [0] * 80).result()
    assert full.value.stored == small.lookup(model, keys) == 40


def test_a_block_larger_than_the_pool_evicts_nothing(small, name):
    Worker(model_of(name)).attach(small).put([b"k"], [0]).result()
    huge = Worker(model_of(name, 41 * 1024), page_count=1).attach(small)
    with pytest.raises(kvd.PoolFull, match="pool_size"):
        huge.put([b"k"], [0]).result()
    assert small.lookup(model_of(name), [b"k"]) == 1


def test_leased_blocks_stay_and_each_lease_ends_on_time(_small, small, name):
    model = model_of(name, 1024)
    cache = Worker(model, page_count=1).attach(small)
    long, short, flood = (model.keys(range(16 * n), salt=bytes([n])) for n in (10, 11, 30))
    cache.put(long + short, [0] * 21).result()
    with small.lease(model, long, ttl=600) as lease:
        brief = small.lease(model, short, ttl=0.1)
        assert (lease.count, brief.count) == (10, 11)
        wait_until(lambda: _small.status().pool.leased_bytes == 10 * MIB)
        with pytest.raises(kvd.Miss, match="lease has ended"):
            brief.renew()
        lease.renew()
        cache.put(flood, [0] * 30).result()
        assert (small.lookup(model, long), small.lookup(model, short)) == (10, 0)
        assert lease.ticket not in repr(lease)
    assert _small.status().pool.leased_bytes == 0


def test_leases_cannot_take_the_whole_pool(_small, small, name):
    model = model_of(name, 1024)
    keys = model.keys(range(16 * 40))
    with small.lease(model, keys[:30], pending=True), small.lease(model, keys[:30], pending=True):
        with pytest.raises(kvd.PoolFull, match="lease_limit"):
            small.lease(model, keys[30:], pending=True)
        assert _small.status().pool.leased_bytes == 30 * MIB


@PATHS
def test_close_drains(client, name, memory):
    worker = Worker(model_of(name, 1024), page_count=1, memory=memory)
    futures = [worker.attach(client).put([b"0"], [0])]
    futures += [worker.cache.put([bytes([i])], [0]) for i in range(20)]
    worker.cache.close()
    assert [future.exception(0) for future in futures] == [None] * 21
    with pytest.raises(kvd.InvalidRequest, match="closed"):
        worker.cache.put([b"k"], [0]).result()


@PATHS
def test_a_future_outlasts_a_paused_daemon_and_the_timeout(_small, name, memory):
    """Ending early would hand the engine pages that the daemon is yet to write."""
    worker, kv = Worker(model_of(name), memory=memory), whole_kv(2, 16, 4, 8)
    worker.fill(kv, [0])
    with kvd.connect(_small.socket, timeout=1) as client:
        worker.attach(client).put([b"k"], [0]).result()
        worker.blank()
        _small.pause()
        try:
            future = worker.cache.get([b"k"], [1])
            with pytest.raises(kvd.Unavailable, match="did not answer"):
                client.lookup(worker.model, [b"k"])
            time.sleep(0.2)
            assert not future.cancel() and not future.done()
        finally:
            _small.resume()
        future.result(60)
    assert worker.holds(kv, [1])


@PATHS
def test_an_abandoned_put_never_stores_what_its_pages_hold_later(_small, small, name, memory):
    worker, kv = Worker(model_of(name), memory=memory), whole_kv(2, 16, 4, 8)
    worker.fill(kv, [0])
    worker.attach(small).put([b"before"], [0]).result()
    _small.pause()
    try:
        put, get = worker.cache.put([b"k"], [0]), worker.cache.get([b"before"], [1])
        assert worker.cache.abandon()
        worker.blank()
        assert isinstance(worker.cache.put([b"after"], [0]).exception(0), kvd.InvalidRequest)
        assert memory == "cpu" or not get.done()  # the daemon may yet write its page
    finally:
        _small.resume()
    assert put.exception(60) and get.exception(60)
    worker.cache.close()
    assert small.lookup(worker.model, [b"after"]) == 0
    # The staged path may have sent the page before, and then it is whole.
    for key in [b"before", b"k"][: 1 + small.lookup(worker.model, [b"k"])]:
        worker.attach(small).get([key], [1]).result()
        assert worker.holds(kv, [1])


def test_a_staged_put_that_waits_behind_others_reads_no_page_once_abandoned(
    _small, small, name, monkeypatch
):
    monkeypatch.setattr(Staging, "gather", gather := Mock())
    cache = Worker(model_of(name), memory="cpu").attach(small)
    _small.pause()
    try:
        get, put = cache.get([b"absent"], [1]), cache.put([b"k"], [0])
        assert cache.abandon()
    finally:
        _small.resume()
    assert get.exception(60) and isinstance(put.exception(60), kvd.Unavailable)
    gather.assert_not_called()


def test_threads_share_a_client_and_a_cache(client, name):
    worker, kv = Worker(model_of(name), page_count=128), whole_kv(2, 16 * 64, 4, 8)
    keys = worker.model.keys(range(16 * 64))
    worker.fill(kv, range(64))
    cache = worker.attach(client)

    def round_trip(i):
        cache.put([keys[i]], [i]).result()
        cache.get([keys[i]], [64 + i]).result()
        return client.lookup(worker.model, [keys[i]])

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(round_trip, range(64))) == [1] * 64
    assert worker.holds(torch.cat([kv, kv], 2), range(128))


def test_three_hundred_layers_and_a_million_tokens(client, name):
    deep = kvd.Model(name, block_tokens=1, layers=300, kv_heads=1, head_dim=1, dtype=torch.int16)
    worker, kv = Worker(deep, "BND", paired=True), whole_kv(300, 3, 1, 1, torch.int16)
    worker.fill(kv, [0, 1, 2])
    worker.attach(client).put(deep.keys(range(3)), [0, 1, 2]).result()
    worker.blank()
    worker.cache.get(deep.keys(range(3)), [5, 4, 3]).result()
    assert worker.holds(kv, [5, 4, 3])
    long = kvd.Model(name, block_tokens=16, layers=1, kv_heads=1, head_dim=1, dtype=torch.int8)
    keys = long.keys(range(1 << 20))
    Worker(long).attach(client).put(keys, [0] * len(keys)).result()
    assert client.lookup(long, keys) == 1 << 16


def test_shared_memory_goes_with_its_last_view():
    def memfds():
        gc.collect()
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum("kvd-pages" in link for link in links)

    before = memfds()
    view = kvd.shared_empty((4, 1024), dtype=torch.bfloat16)[1:].t()
    assert memfds() == before + 1 and view.fill_(2).sum() == 6144
    del view
    assert memfds() == before


def test_a_worker_loads_nothing_of_the_daemon():
    program = "import kvd, sys; kvd.connect; print({'numba', 'nixl', 'uvloop'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
