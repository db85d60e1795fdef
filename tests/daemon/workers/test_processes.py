"""Workers and daemons that die, idle or leave."""

import glob
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import kvd
from kvd.v1.kvd_pb2 import StatusRequest
from kvd.v1.kvd_pb2_grpc import KvdStub
from tests import oracle
from tests.daemon.faulty import FaultyDaemon
from tests.daemon.helpers import is_served, kv_of, small_model
from tests.daemons import Daemon, wait_until

# It takes a lease, and puts two blocks for each line on its input.
WORKER = """
import sys, grpc
from kvd.v1 import kvd_pb2 as pb, kvd_pb2_grpc
from tests.raw import RawWorker, raw_model

stub = kvd_pb2_grpc.KvdStub(grpc.insecure_channel("unix:" + sys.argv[1]))
worker = RawWorker(sys.argv[1])
stub.Attach(worker.attach_request("doomed"))
worker.transfer(stub, op="PUT", keys=[b"a"], pages=[0])
stub.Lease(pb.LeaseRequest(blocks={"model": raw_model("doomed"), "keys": [b"a"]}, ttl=1))
print("ready", flush=True)
for line in sys.stdin:
    worker.transfer(stub, op="PUT", keys=[b"b", b"c"], pages=[1, 2])
"""


@pytest.fixture(scope="module")
def faulty():
    with FaultyDaemon() as daemon:
        yield daemon


def mappings(daemon):
    return Path(f"/proc/{daemon.process.pid}/maps").read_text()


def test_a_killed_worker_leaves_no_mapping_reservation_or_lease(faulty):
    command = [sys.executable, "-c", WORKER, faulty.socket]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"ready\n"
        with faulty.hanging("copy") as reached:
            worker.stdin.write(b"\n")
            worker.stdin.flush()
            reached()
            assert faulty.status().pool.reserved_bytes > 0
            worker.kill()
            wait_until(lambda: not faulty.status().workers)
            assert "memfd:raw" in mappings(faulty)  # a copy still reads it
    wait_until(lambda: "memfd:raw" not in mappings(faulty))
    status = faulty.status()
    assert (status.pool.reserved_bytes, status.pool.blocks) == (0, 1)
    wait_until(lambda: not faulty.status().leases)
    assert faulty.metric("kvd_leases_expired_total") == 1


def test_a_large_worker_detaches_while_others_are_served(faulty, name):
    model = small_model(name)
    tensors = [kvd.shared_empty((2, 1 << 15, 4, 2, 32), dtype=torch.float32) for _ in range(2)]
    with kvd.connect(faulty.socket, timeout=60) as client, ThreadPoolExecutor() as threads:
        large = client.attach(model, [tensor.fill_(1) for tensor in tensors], layout="KBNHD")
        other = oracle.Worker(model)
        other.attach(client)
        with faulty.hanging("unmap") as reached:
            closing = threads.submit(large.close)
            reached()
            other.fill(kv_of(1), [3])
            other.cache.put([b"key"], [3]).result(60)
            other.blank()
            other.cache.get([b"key"], [7]).result(60)
            assert other.holds(kv_of(1), [7])
            assert not closing.done()
        closing.result(60)


def test_a_worker_that_is_idle_for_hours_stays_attached(tmp_path):
    libraries = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    if not libraries:
        pytest.skip("it needs Debian's libfaketime")
    clock = tmp_path / "clock"
    clock.write_text("+0")
    env = {
        "LD_PRELOAD": libraries[0],
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_CACHE_DURATION": "1",
    }
    with Daemon(env=env, stall_timeout=86400) as daemon, kvd.connect(daemon.socket) as client:
        worker = oracle.Worker(small_model("model"))
        worker.fill(kv_of(1), [0])
        worker.attach(client).put([b"key"], [0]).result(60)
        client.lease(worker.model, [b"key"], ttl=3600)
        (tmp_path / "later").write_text("+12h")
        (tmp_path / "later").rename(clock)
        with daemon.channel() as channel:
            status = KvdStub(channel).Status  # without a deadline, which the jump would pass
            wait_until(lambda: not status(StatusRequest()).leases, "timers to see the hours")
        assert len(daemon.status().workers) == 1
        worker.blank()
        worker.cache.get([b"key"], [1]).result(60)
        assert worker.holds(kv_of(1), [1])
        assert daemon.log.count("attached") == 1


def test_the_daemon_restarts_under_a_live_engine_and_leaves_no_memory_behind():
    with Daemon() as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        # No file backs the pool, so nothing can outlive the process.
        lines = [line for line in mappings(daemon).splitlines() if " rw-s " in line]
        assert [line for line in lines if "anon_inode" not in line] == []

        worker = oracle.Worker(small_model("model"))
        worker.fill(kv_of(3), [0, 1, 2])
        keys = worker.model.keys(range(12))
        worker.attach(client).put(keys[:1], [0]).result(60)
        daemon.pause()
        in_flight = worker.cache.put(keys, [0, 1, 2])
        daemon.kill()
        with pytest.raises(kvd.Unavailable):
            in_flight.result(60)
        with pytest.raises(kvd.Unavailable):
            client.lookup(worker.model, keys)

        daemon.start()
        assert client.lookup(worker.model, keys) == 0
        worker.cache.put(keys, [0, 1, 2]).result(60)
        assert is_served(client, "model")
