"""Readiness, the fd store, the drain and the watchdog."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import kvd
from tests import oracle
from tests.daemon.faulty import FaultyDaemon
from tests.daemon.helpers import Systemd, healthz, is_served, kv_of, small_model, store
from tests.daemons import Daemon, wait_until

Status = health_pb2.HealthCheckResponse


def grpc_health(daemon):
    with daemon.channel() as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        requests = (health_pb2.HealthCheckRequest(service=name) for name in ("", "kvd.v1.Kvd"))
        return {check(request, timeout=60).status for request in requests}


def start_put(client, name):
    worker = oracle.Worker(small_model(name))
    worker.fill(kv_of(3), [0, 1, 2])
    return worker.attach(client).put(worker.model.keys(range(12)), [0, 1, 2])


def test_the_fd_store_keeps_the_cache_and_sigterm_drains(tmp_path):
    with (
        Systemd(f"@kvd-test-{os.getpid()}") as systemd,
        FaultyDaemon(env=systemd.env) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        systemd.wait_for("READY=1")
        before_ready = systemd.lines[: systemd.lines.index("READY=1")]
        assert "STATUS=faulting in 64 MiB: 100%" in before_ready
        assert any(line.startswith("EXTEND_TIMEOUT_USEC=") for line in before_ready)
        assert len(systemd.fds) == 1

        with daemon.hanging("copy") as reached:
            put = start_put(client, "model")
            reached()
            daemon.process.send_signal(signal.SIGTERM)
            systemd.wait_for("STOPPING=1")
            wait_until(lambda: not os.path.exists(daemon.socket))
            assert healthz(daemon) == (503, "stopping")
            assert not put.done()
        put.result(60)
        assert daemon.process.wait(60) == 0
        assert daemon.folder.is_dir()

        daemon.prefix = systemd.hand_back()
        daemon.start()
        assert is_served(client, "model")
        assert daemon.metric("kvd_pool_recovered_blocks") == 3
        assert len(systemd.fds) == 1

        # A pool file takes its place, and the stored pool must not go on holding memory.
        daemon.flags["pool_file"] = tmp_path / "pool"
        daemon.restart()
        systemd.wait_for("READY=1", 3)
        assert systemd.fds == []


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    with Systemd(tmp_path_factory.mktemp("systemd") / "notify") as systemd:
        env = systemd.env | {"WATCHDOG_USEC": "200000"}
        with FaultyDaemon(env=env, stall_timeout=1.5) as daemon:
            yield daemon, systemd


@pytest.mark.parametrize("place", ["copy", "loop"])
def test_what_is_stuck_trips_the_watchdog_and_the_probes(watched, place, name):
    daemon, systemd = watched
    with kvd.connect(daemon.socket, timeout=60) as client, ThreadPoolExecutor() as threads:
        wait_until(lambda: healthz(daemon) == (200, "ok"))
        assert grpc_health(daemon) == {Status.SERVING}
        with daemon.hanging(place):
            if place == "copy":
                request = start_put(client, name)
                wait_until(lambda: grpc_health(daemon) == {Status.NOT_SERVING})
                assert daemon.metric("kvd_healthy") == 0
                assert daemon.metric("kvd_copy_stalled_seconds") > 1.5
            else:
                request = threads.submit(client.lookup, small_model(name), [b"key"])
            wait_until(lambda: healthz(daemon)[0] == 503)
            assert f"{place} has been stuck" in healthz(daemon)[1]
            pings = systemd.lines.count("WATCHDOG=1")
            time.sleep(0.3)
            assert systemd.lines.count("WATCHDOG=1") == pings
        request.result(60)
        systemd.wait_for("WATCHDOG=1", pings + 2)
        assert grpc_health(daemon) == {Status.SERVING}
        assert place == "copy" or daemon.metric("kvd_loop_lag_seconds_sum") > 1


def test_a_daemon_that_stays_stuck_ends_itself_and_frees_its_workers():
    with FaultyDaemon(stall_timeout=0.4) as daemon, kvd.connect(daemon.socket) as client:
        with daemon.hanging("copy"):
            put = start_put(client, "model")
            with pytest.raises(kvd.Unavailable):
                put.result(60)
        assert daemon.process.wait(60) == 1
        assert "cpu/mover.py" in daemon.log  # the stacks say where


def test_under_the_journal_lines_have_a_priority_and_no_time():
    with Daemon(start=False) as daemon:
        (daemon.folder / "log").touch()
        log = (daemon.folder / "log").stat()
        daemon.env = {"JOURNAL_STREAM": f"{log.st_dev}:{log.st_ino}"}
        daemon.start()
        with kvd.connect(daemon.socket, timeout=60) as client:
            store(client, "a\n<0>b")
        assert daemon.stop(signal.SIGINT) == 0
        assert all(re.match("<6>[a-z]", line) for line in daemon.log.splitlines()), daemon.log
