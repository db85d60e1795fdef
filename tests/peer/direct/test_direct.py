"""Pulls without NIXL: which way they take, and what the reader lets into its pool."""

import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from types import SimpleNamespace

import numpy as np
import pytest

from kvd.peer.direct import runs
from kvd.peer.direct.landing import Landing
from kvd.peer.direct.process import can_read
from kvd.v1 import peer_pb2 as pb
from tests.daemons import wait_until
from tests.peer.nodes import Blocks
from tests.peer.relay import Relay

SLOT = 4096


def ways_of(reader, source, blocks):
    """The ways without NIXL by which all of the blocks came."""

    def counts():
        return {
            w: reader.metric("kvd_peer_direct_bytes_total", transport=w) for w in ("memory", "tcp")
        }

    before, ticket = counts(), source.offer(blocks)
    assert reader.fetches(blocks, ticket)
    source.client.release(ticket)
    return [way for way, count in counts().items() if count - before[way] == blocks.size]


def test_a_pull_takes_memory_within_a_host_and_else_nixl_unless_runs_are_short(
    source, nhd_source, reader
):
    assert ways_of(reader, nhd_source, Blocks(300, kib=32)) == ["tcp"]
    assert ways_of(reader, nhd_source, Blocks(9, kib=1024)) == []
    # Where Linux keeps one daemon from reading another, the network serves.
    is_allowed = os.geteuid() == 0 and int(status_of("CapEff"), 16) >> 19 & 1
    assert ways_of(reader, source, Blocks(300, kib=32)) in [["memory"], ["tcp"]][: 2 - is_allowed]


def status_of(field):
    with open("/proc/self/status") as file:
        return next(line.split()[1] for line in file if line.startswith(field))


def test_only_the_process_that_made_the_offer_on_this_host_is_read(source):
    blocks = Blocks(1)
    request = pb.Open(
        oldest_version=1,
        newest_version=1,
        timeout=60,
        ticket=source.offer(blocks),
        model=blocks.inline(slice(None)).model,
    )
    with Relay(source.address) as relay, ThreadPoolExecutor(1) as thread:
        ended = socket.socketpair()

        def requests():
            yield pb.FromReader(open=request)
            ended[0].recv(1)

        with ended[0], ended[1]:
            process = thread.submit(next, relay.source.Read(requests())).result(60).offer.process
    assert process.pid == source.process.pid
    assert not can_read(process, ip_address("192.0.2.1"))
    for field, value in (("pid_namespace", 1), ("mark", bytes(16)), ("mark_address", 8)):
        other = pb.Offer.Process.FromString(process.SerializeToString())
        setattr(other, field, value)
        assert not can_read(other, ip_address("127.0.0.1"))
    source.client.release(request.ticket)


@pytest.fixture
def site():
    """Five slots, of which a landing has the second, third and fifth, and a connection to it."""
    memory = np.zeros((5, SLOT), np.uint8)
    addresses = memory.ctypes.data + SLOT * np.array([4, 1, 2])
    landing = Landing(
        [SimpleNamespace(addresses=addresses, frame=SimpleNamespace(size=SLOT))], 0, 60
    )
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as thread,
        socket.create_connection(listener.getsockname()) as sender,
    ):

        def fill():
            with listener.accept()[0] as connection:
                landing.fill_from(connection)

        yield memory, landing, sender, thread.submit(fill)


@pytest.mark.parametrize(
    ("start", "size"), [(0, 1), (SLOT, 2 * SLOT + 1), (3 * SLOT, 1), (SLOT, -1), (SLOT, 2**63 - 1)]
)
def test_nothing_lands_outside_the_slots(site, start, size):
    memory, _, sender, filling = site
    sender.sendall(struct.pack("<4q", 1, 0, memory.ctypes.data + start, size) + b"x" * 99)
    assert "outside the slots" in str(filling.exception(60)) and not memory.any()


def test_a_close_fences_off_a_batch_that_is_half_sent(site):
    memory, landing, sender, filling = site
    sender.sendall(struct.pack("<4q", 1, 0, memory[1].ctypes.data, 2 * SLOT) + b"x" * SLOT)
    wait_until(memory[1].all)
    landing.close()
    landing.fenced.result(60)
    assert isinstance(filling.exception(60), OSError) and not memory[2:].any()


def test_calls_that_move_only_a_part_go_on_where_they_stopped():
    data = np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8)
    landed, sizes = np.zeros_like(data), np.full(1024, 1000)
    one, other = socket.socketpair()
    with one, other, ThreadPoolExecutor(1) as thread:
        scattered = np.column_stack([landed.ctypes.data + 1024 * np.arange(1024), sizes])
        thread.submit(one.sendall, data[:1_024_000])
        runs._move(runs._libc.recvmsg, other, scattered, 0)  # each call takes what has come
    assert landed.reshape(1024, -1)[:, :1000].tobytes() == data[:1_024_000].tobytes()


@pytest.mark.parametrize("run", [3000, 4096, 2 << 20])
def test_a_long_batch_lands_whole_and_a_short_message_wakes_the_reader_after_it(run):
    count = (2 << 20) // run
    data = np.random.default_rng(0).integers(0, 256, count * run, np.uint8)
    landed = np.zeros((count, run + 8), np.uint8)
    scattered = np.column_stack([landed.ctypes.data + (run + 8) * np.arange(count), [run] * count])
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor(1) as thread,
        socket.create_connection(listener.getsockname()) as sender,
        listener.accept()[0] as reader,
    ):
        receiving = thread.submit(runs.receive, reader, scattered)
        sender.sendall(data[:-1])
        sender.sendall(data[-1:])
        receiving.result(60)
        assert reader.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) == 1
    assert landed[:, :run].tobytes() == data.tobytes() and not landed[:, run:].any()
