"""Every call is answered, whatever the daemon does, and no lease is left behind."""

import logging
from contextlib import closing

import pytest
import torch

import kvd
from kvd.connectors.common import logs
from kvd.connectors.common.leases import LeaseCall, Leases
from tests.daemons import Daemon, wait_until

MODEL = kvd.Model("m", block_tokens=4, layers=1, kv_heads=1, head_dim=8, dtype="float32")


@pytest.fixture(scope="module")
def node():
    with Daemon(pool_size="16MiB") as daemon:
        yield daemon


@pytest.fixture
def leases(node):
    with closing(Leases(node.socket, 30, MODEL, None)) as leases:
        yield leases
    wait_until(lambda: not held(node), "the leases to end", timeout=10)


@pytest.fixture
def keys(name):
    return MODEL.keys(range(12), salt=name.encode())


def put(node, keys):
    pages = kvd.shared_empty((2, 3, 4, 1, 8), dtype=torch.float32)
    with kvd.connect(node.socket, timeout=60) as client:
        client.attach(MODEL, [pages], layout="KBNHD").put(keys, range(len(keys))).result()


def held(node):
    return sum(model.count for model in node.status().leases)


def ask(leases, *call):
    leases.submit(LeaseCall(*call))
    (answer,) = wait_until(leases.answers)
    return answer


def test_a_lookup_holds_its_hit_until_it_is_released_or_closed(node, leases, keys):
    put(node, keys[:2])
    assert [ask(leases, "lookup", n, keys)[:2] for n in (1, 2)] == [(1, 2), (2, 2)]
    assert held(node) == 2
    leases.submit(LeaseCall("release", 1))
    wait_until(lambda: held(node) == 1)


@pytest.mark.parametrize("saved", [2, 3])
def test_only_a_promise_that_was_kept_outlasts_its_settling(node, leases, keys, saved):
    ticket = ask(leases, "promise", 1, keys).ticket
    put(node, keys[:saved])
    leases.submit(LeaseCall("settle", 1))
    ask(leases, "promise", 2, keys)  # it is answered after the settling
    assert held(node) == 1 + (saved == 3)
    leases.submit(LeaseCall("release", 2, tickets=[ticket]))


def test_a_stalled_daemon_is_not_waited_for(node, keys):
    put(node, keys)
    with closing(Leases(node.socket, 0.2, MODEL, None)) as leases:
        node.pause()
        try:
            assert ask(leases, "lookup", 1, keys).blocks is None
            assert leases.stalled
        finally:
            node.resume()
        numbers = iter(range(2, 1 << 20))
        wait_until(lambda: ask(leases, "lookup", next(numbers), keys).blocks == 3)
    wait_until(lambda: not held(node), "the leases to end", timeout=10)


def test_an_absent_daemon_is_logged_once_in_the_engines_log(tmp_path, keys, caplog, monkeypatch):
    monkeypatch.setattr(logs.log, "logger", logs.log.logger)  # to restore it
    logs.send_logs_to("engine.kvd")
    with closing(Leases(str(tmp_path / "none.sock"), 30, MODEL, None)) as leases:
        assert [ask(leases, "lookup", number, keys).blocks for number in range(3)] == [None] * 3
    (record,) = (record for record in caplog.records if record.name == "engine.kvd")
    assert (record.levelno, "lookups fail" in record.message) == (logging.WARNING, True)
