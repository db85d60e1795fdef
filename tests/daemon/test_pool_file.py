"""A pool in a file: what survives, what is refused, and what starts empty."""

import hashlib
import os
import random
import shutil
import struct
import threading
from pathlib import Path

import numpy as np
import pytest

import kvd
from kvd.v1 import kvd_pb2 as pb
from tests import oracle
from tests.daemon.helpers import (
    is_served,
    kv_of,
    memory_folder,
    refusal,
    small_model,
    store,
    torture,
)
from tests.daemon.samples import (
    BOOT_ID_AT,
    FORMAT_AT,
    SAMPLE_SIZE,
    blocks_at_start,
    counted_kv,
    patch,
    unpack,
)
from tests.daemons import Daemon


@pytest.fixture
def path():
    with memory_folder() as folder:
        yield folder / "pool"


@pytest.fixture
def sample(path):
    return unpack(1, path)


def digest(path):
    return hashlib.sha1(path.read_bytes()).digest(), path.stat().st_mtime_ns


def write_sample(client):
    """What the stored pool holds. Never write it again: a new format gets a new sample."""
    store(client, "dropped")
    oracle.put_all(client, oracle.deployment(small_model("split"), tp=2), counted_kv(10))
    worker = oracle.Worker(small_model("one layer"))
    worker.fill(counted_kv(4), [0])
    worker.attach(client).put([b"short key"], [0], layers=[1]).result(60)


def test_the_stored_sample_of_format_1_is_served(sample):
    with (
        Daemon(pool_file=sample, pool_size=SAMPLE_SIZE) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        assert {m.model: m.blocks for m in daemon.status().models} == {"split": 3, "one layer": 1}
        assert oracle.all_read(client, [oracle.Worker(small_model("split"))], counted_kv(10))
        worker = oracle.Worker(small_model("one layer"))
        worker.attach(client).get([b"short key"], [5], layers=[1]).result(60)
        assert worker.holds(counted_kv(4), [5], layers=[1])
        assert client.lookup(worker.model, [b"short key"]) == 0

        # Second daemons leave it alone.
        for flags in ({"pool_file": sample, "discard_unfit_pool": True}, {"socket": daemon.socket}):
            status, error = refusal(**flags)
            assert status == 1
            assert "another" in error
        assert oracle.all_read(client, [oracle.Worker(small_model("split"))], counted_kv(10))
        assert daemon.status().pool.blocks == 4


UNFIT = {
    "newer": (lambda path: patch(path, FORMAT_AT, struct.pack("<Q", 3)), SAMPLE_SIZE, "newer"),
    "cut short": (lambda path: os.truncate(path, 1 << 20), SAMPLE_SIZE, "1048576 bytes"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_pool_that_does_not_fit_is_refused_untouched_or_discarded(sample, case):
    change, size, words = UNFIT[case]
    change(sample)
    before = digest(sample)
    with pytest.raises(kvd.InvalidRequest, match=f"{words}.*discard_unfit_pool"):
        blocks_at_start(sample, size)
    assert digest(sample) == before
    assert blocks_at_start(sample, size, discard_unfit_pool=True) == 0
    assert sample.read_bytes()[:24] == struct.pack("<8sQQ", b"kvd pool", 2, size)


def test_a_pool_that_fits_is_not_discarded(sample):
    assert blocks_at_start(sample, discard_unfit_pool=True) == 4


@pytest.mark.parametrize("data", [b"x", b"thesis" * 9999, bytes(4096)], ids=["1", "text", "zeros"])
def test_a_file_that_is_not_a_pool_is_never_discarded(path, data):
    path.write_bytes(data)
    with pytest.raises(kvd.InvalidRequest, match="not a kvd pool"):
        blocks_at_start(path, discard_unfit_pool=True)
    assert path.read_bytes() == data


@pytest.mark.parametrize("name", [".", "missing/pool", "fifo"])
def test_a_path_that_cannot_be_a_pool_is_refused(tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(kvd.InvalidRequest, match="cannot open the pool file"):
        blocks_at_start(tmp_path / name)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_file_is_refused(tmp_path):
    (tmp_path / "pool").touch()
    os.chown(tmp_path / "pool", 12345, 12345)
    with pytest.raises(kvd.InvalidRequest, match="another user"):
        blocks_at_start(tmp_path / "pool")


def test_a_pool_from_before_a_reboot_starts_empty(sample, caplog):
    patch(sample, BOOT_ID_AT, b"another boot")
    assert blocks_at_start(sample) == 0
    assert "reboot" in caplog.text


def test_a_pool_whose_creation_was_cut_short_starts_empty(sample):
    os.truncate(sample, 88)
    assert blocks_at_start(sample) == 0


def test_a_damaged_pool_never_crashes_or_serves_wrong_bytes(path):
    assert torture("fuzz_pool", path, 250).keys() == {"refused", "empty", "recovered"}


def test_the_store_survives_sigkill_at_any_instant(path):
    assert torture("kill_store", path, 80) > 10_000


def test_a_kill_as_blocks_slide_loses_one_at_most_and_tears_none(path):
    assert torture("kill_slide", path, 15)["slid"]


def test_a_daemon_that_is_killed_in_mid_put_serves_all_that_it_confirmed(path):
    rng, model, confirmed = random.Random(1), small_model("model"), []
    writer, reader = oracle.Worker(model), oracle.Worker(model, "KBHND")
    pages = list(range(8))
    with Daemon(pool_file=path, pool_size="40MiB") as daemon, kvd.connect(daemon.socket) as client:
        assert path.stat().st_mode & 0o777 == 0o600
        writer.attach(client), reader.attach(client)
        for _ in range(4):
            first = len(confirmed)
            killer = threading.Timer(rng.uniform(0, 0.1), daemon.kill)
            with pytest.raises(kvd.Unavailable):
                while True:
                    seed = len(confirmed)
                    writer.fill(kv_of(8, seed), pages)
                    confirmed.append(False)
                    writer.cache.put(model.keys([seed] * 32), pages).result(60)
                    confirmed[seed] = True
                    if seed == first:
                        killer.start()
            killer.join()
            daemon.start()
            assert daemon.status().pool.reserved_bytes == 0
            for seed, was_confirmed in enumerate(confirmed):
                keys = model.keys([seed] * 32)
                hits = client.lookup(model, keys)
                assert hits == 8 or not was_confirmed
                reader.blank()
                reader.cache.get(keys[:hits], pages[:hits]).result(60)
                assert reader.holds(kv_of(8, seed)[:, :, : 4 * hits], pages[:hits])


def test_a_million_blocks_come_back(path):
    if shutil.disk_usage(path.parent).free < 3 << 30:
        pytest.skip("/dev/shm is too small")
    group = {"layers": [0], "kv_heads": 1, "head_dim": 1, "planes": 1, "dtype": "int32"}
    model = pb.Model(name="tiny", block_tokens=1, groups=[group])
    batches = np.arange(1_000_000, dtype="<i4").reshape(8, -1)
    blocks = [pb.Inline(model=model, keys=numbers.view("V4").tolist()) for numbers in batches]
    with Daemon(pool_file=path, pool_size="2GiB") as daemon:
        for inline, numbers in zip(blocks, batches, strict=True):
            daemon.call("Put", pb.PutRequest(blocks=inline, data=(~numbers).tobytes()))
        daemon.restart()
        for inline, numbers in zip(blocks, batches, strict=True):
            assert daemon.call("Get", pb.GetRequest(blocks=inline)).data == (~numbers).tobytes()


def test_a_pool_on_hugetlbfs_survives():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    folders = [m[1] for m in mounts if m[2] == "hugetlbfs" and os.access(m[1], os.W_OK)]
    pages = Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
    if not folders or not pages.exists() or int(pages.read_text()) < 16:
        pytest.skip("it needs a hugetlbfs mount, and 16 free huge pages")
    path = Path(folders[0], f"kvd-test-{os.getpid()}")
    try:
        with (
            Daemon(pool_file=path, pool_size="15MiB") as daemon,
            kvd.connect(daemon.socket, timeout=60) as client,
        ):
            store(client, "model")
            daemon.restart()
            assert is_served(client, "model")
    finally:
        path.unlink(missing_ok=True)
