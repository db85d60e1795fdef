"""The released client with this daemon, and this client with the released daemon."""

from contextlib import closing

import pytest
import torch

import kvd
from kvd.connectors.common.description import Description
from kvd.connectors.common.reporter import Reporter
from tests import oracle
from tests.blocks import model_of
from tests.compat.programs import PROGRAMS, read_samples, write_samples
from tests.daemons import wait_until


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_released_client_with_the_new_daemon(in_release, new, name, program):
    in_release(program, new.socket, name)


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_new_client_with_the_released_daemon(old, name, program):
    program(old.socket, name)


@pytest.mark.parametrize("daemon_release", ["old", "new"])
def test_each_client_reads_what_the_other_wrote(in_release, request, name, daemon_release):
    socket = request.getfixturevalue(daemon_release).socket
    in_release(write_samples, socket, f"{name}-old")
    read_samples(socket, f"{name}-old")
    write_samples(socket, f"{name}-new")
    in_release(read_samples, socket, f"{name}-new")


def test_new_calls_tell_at_once_that_the_released_daemon_is_too_old(old, name):
    model, keys = model_of(name), [b"key"]
    with kvd.connect(old.socket, timeout=60) as client:
        for call, *arguments in (
            (client.watch,),
            (client.locate, keys),
            (client.retain, keys, "id"),
            (client.unretain, "id"),
        ):
            with pytest.raises(kvd.Unavailable, match="run a kvd at least as new"):
                call(model, *arguments)
        assert client.lookup(model, keys) == 0


@pytest.mark.parametrize("memory", ["shared", "cpu"])
def test_the_released_daemon_stores_a_put_that_may_be_declined(old, name, memory):
    model = kvd.Model(name, block_tokens=4, layers=2, kv_heads=2, head_dim=8, dtype=torch.uint8)
    kv, (keys, _) = oracle.whole_kv(2, 8, 2, 8, torch.uint8), oracle.keys_and_tail(model, 8)
    worker = oracle.Worker(model, memory=memory)
    worker.fill(kv, [0, 1])
    with kvd.connect(old.socket, timeout=60) as client:
        cache = worker.attach(client)
        for layer in 0, 1:
            cache.put(keys, [0, 1], layers=[layer], may_decline=True).result(60)
        assert oracle.all_read(client, [oracle.Worker(model)], kv)


def test_the_released_daemon_takes_no_reports_and_yet_counts_as_up(old, name):
    with closing(Reporter(old.socket, 60, model_of(name), Description("chat", {}))) as reports:
        wait_until(lambda: reports.up is not None)
        assert reports.up


def test_the_released_daemon_makes_no_promise_about_abandoned_puts(old, name):
    model = kvd.Model(name, block_tokens=1, layers=1, kv_heads=1, head_dim=8, dtype="float32")
    with kvd.connect(old.socket, timeout=60) as client:
        pages = kvd.shared_empty([4, 2, 1, 1, 8], dtype=torch.float32)
        assert client.attach(model, [pages], layout="BKNHD").abandon() is False
