"""What a scrape and the log say, after known work."""

import logging
import socket
import threading
import urllib.request
from contextlib import ExitStack

import pytest

import kvd
from kvd.daemon.observe import exporter, logs
from tests import oracle
from tests.daemon.helpers import BLOCK_BYTES, is_served, kv_of, refusal, small_model, store
from tests.daemons import Daemon, wait_until

POOL_BLOCKS = 32


@pytest.fixture(scope="module")
def own():
    with Daemon(pool_size=POOL_BLOCKS * BLOCK_BYTES, log_level="debug") as daemon:
        yield daemon


@pytest.fixture
def client(own):
    own.clear()
    with kvd.connect(own.socket, timeout=60) as connected:
        yield connected


def growth(daemon, name, **labels):
    before = daemon.metric(name, **labels)
    return lambda: daemon.metric(name, **labels) - before


def test_transfers_lookups_and_failures_are_counted(own, client, name):
    put = growth(own, "kvd_transfer_bytes_total", op="put")
    staged = growth(own, "kvd_path_bytes_total", op="put", path="staged")
    gets = growth(own, "kvd_transfer_seconds_count", op="get", path="shared")
    hits, misses = (growth(own, "kvd_lookup_tokens_total", result=r) for r in ("hit", "miss"))
    failures = growth(own, "kvd_failures_total", op="get", cause="miss")

    model = small_model(name)
    keys = oracle.put_all(client, [oracle.Worker(model, memory="cpu")], kv_of(3))
    assert is_served(client, name)
    assert client.lookup(model, [*keys, b"x", b"y"]) == 3
    with pytest.raises(kvd.Miss):
        oracle.Worker(model).attach(client).get([b"x"], [0]).result(60)

    assert put() == staged() == 3 * BLOCK_BYTES
    assert (gets(), hits(), misses(), failures()) == (2, 12, 8, 1)


def test_the_pools_states_leases_and_workers_are_read(own, client, name):
    keys = store(client, name)
    with client.lease(small_model(name), keys[:2]), oracle.Worker(small_model(name)).attach(client):
        expected = {
            "kvd_pool_capacity_bytes": POOL_BLOCKS * BLOCK_BYTES,
            "kvd_pool_state_bytes": POOL_BLOCKS * BLOCK_BYTES,
            "kvd_pool_used_bytes": 3 * BLOCK_BYTES,
            "kvd_pool_blocks": 3,
            "kvd_leases": 1,
            "kvd_leased_bytes": 2 * BLOCK_BYTES,
            "kvd_healthy": 1,
        }
        assert {metric: own.metric(metric) for metric in expected} == expected
        assert own.metric("kvd_pool_state_bytes", state="stored") == 3 * BLOCK_BYTES
        assert own.metric("kvd_workers", path="shared") == 1


def test_evictions_are_counted_with_their_age(own, client, name):
    evictions = growth(own, "kvd_evictions_total")
    young = growth(own, "kvd_evicted_age_seconds_bucket", le="512")
    store(client, f"{name}-old", POOL_BLOCKS)
    store(client, f"{name}-new", 5)
    assert evictions() == young() == 5


def test_model_labels_are_bounded_and_plain(own, client):
    hostile = 'a"}\n\x1b[2J\u202e\\'
    store(client, hostile, 2)
    for number in range(24):
        store(client, f"{number}" + "x" * 1000, 1)
    with urllib.request.urlopen(f"http://{own.flags['metrics_listen']}/metrics") as page:
        lines = [line for line in page.read().decode().split("\n") if line.startswith("kvd_model")]
    assert len(lines) == 21
    assert all(line.isprintable() and len(line) < 300 for line in lines)
    assert own.metric("kvd_model_stored_bytes", model='a"}\\n\\x1b[2J\\u202e\\') == 2 * BLOCK_BYTES
    assert own.metric("kvd_model_stored_bytes", model="(other)") == 5 * BLOCK_BYTES
    assert all(line.isprintable() and line[:2] == "20" for line in own.log[:-1].split("\n"))


def test_the_log_holds_no_keys_or_tickets(own, client, name):
    keys = store(client, name)
    with client.lease(small_model(name), keys) as lease:
        ticket = lease.ticket
    with pytest.raises(kvd.PullFailed):
        client.pull(small_model(name), keys, ticket).result(60)
    assert name in own.log
    secrets = [ticket, ticket[-16:], *(key.hex() for key in keys), *(repr(key) for key in keys)]
    assert [secret for secret in secrets if secret in own.log] == []


def test_a_traceback_is_one_line_that_fits_the_journal():
    error = ValueError("\U0001f600" * 100_000 + "the cause")
    failure = (ValueError, error, None)
    record = logging.LogRecord("kvd", logging.ERROR, "", 0, "put failed", (), failure)
    line = logs.OneLine(journal=True).format(record)
    assert line.startswith("<3>put failed\\nValueError") and line.endswith("the cause")
    assert len(line.encode()) < 48 << 10


def test_a_metrics_port_that_was_asked_for_and_is_taken_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, error = refusal(metrics_listen=f"127.0.0.1:{taken.getsockname()[1]}")
    assert status == 1
    assert "choose another --metrics-listen" in error


def test_idle_scrapers_take_few_threads_and_give_way(monkeypatch):
    monkeypatch.setattr(exporter._Handler, "timeout", None)
    monkeypatch.setattr(exporter, "_MAX_THREADS", 4)
    before = set(threading.enumerate())
    with exporter._Server("127.0.0.1", 0, lambda: None) as server, ExitStack() as clients:
        *idle, probe = (
            clients.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
            for _ in range(7)
        )
        probe.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        for _ in range(7):
            server.handle_request()
        assert probe.makefile("rb").read().endswith(b"ok\n")
        assert [client.recv(1) for client in idle[:4]] == [b""] * 4
        wait_until(lambda: len(set(threading.enumerate()) - before) == 2)
