"""Requests on the fd socket, from a worker that follows the protocol's page alone."""

import socket
import struct
import threading

import pytest

from kvd.v1 import kvd_pb2 as pb
from kvd.v1.kvd_pb2_grpc import KvdStub
from tests.daemons import wait_until
from tests.raw import RawWorker


@pytest.fixture
def worker(daemon, name):
    with daemon.channel() as channel, RawWorker(daemon.socket) as raw:
        assert KvdStub(channel).Attach(raw.attach_request(name)).fd_socket_transfers
        raw.fd_socket.settimeout(60)
        yield raw


def request(**fields):
    return pb.TransferRequest(**fields).SerializeToString()


def reply_to(worker):
    packet = worker.fd_socket.recv(1 << 15)
    assert packet[:1] == b"R"
    return pb.TransferReply.FromString(packet[1:])


def test_a_request_may_come_in_parts(worker):
    block = bytes(range(256)) * 4
    worker.memory[:1024] = block
    put = request(id=7, op="PUT", keys=[b"k"], pages=[0])
    for packet in (b"P" + put[:3], b"P" + put[3:5], b"T" + put[5:]):
        worker.fd_socket.send(packet)
    assert reply_to(worker) == pb.TransferReply(id=7)
    worker.fd_socket.send(b"T" + request(id=8, op="GET", keys=[b"k", b"j"], pages=[2, 3]))
    reply = reply_to(worker)
    assert (reply.id, reply.result, reply.count) == (8, reply.MISS, 1)
    assert worker.memory[2048:4096] == block + bytes(1024)


def again(request_id, *layers):
    return b"L" + struct.pack(f"<Q{len(layers)}I", request_id, *layers)


def test_the_last_request_may_be_repeated_for_other_layers(worker):
    block = worker.memory[:1024] = bytes(range(251)) * 4 + bytes(20)
    for packet, result in [
        (b"T" + request(id=1, op="PUT", keys=[b"k"], pages=[0], layers=[1]), "DONE"),
        (again(1, 9), "INVALID"),
        (again(1, 0), "DONE"),
        (b"T" + request(id=1, op="GET", keys=[b"k"], pages=[2], layers=[0]), "DONE"),
        (again(1, 1), "DONE"),
    ]:
        worker.fd_socket.send(packet)
        reply = reply_to(worker)
        assert (reply.id, reply.Result.Name(reply.result)) == (1, result)
    assert worker.memory[2048:3072] == block


@pytest.mark.parametrize(
    "packets",
    [[again(2)], [again(2, 0)[:-1]], [b"P\x10", again(2, 0)], [b"P\x10", b"T\x01", again(2, 0)]],
)
def test_a_repeat_that_is_cut_short_or_follows_parts_ends_the_attachment(worker, packets):
    worker.fd_socket.send(b"T" + request(id=1, op="PUT", keys=[b"k"], pages=[0], layers=[1]))
    reply_to(worker)
    for packet in packets:
        worker.fd_socket.send(packet)
    while worker.fd_socket.recv(1 << 15):
        pass


def test_a_worker_that_reads_no_replies_is_made_to_wait_and_loses_none(worker):
    packets = [b"T" + request(id=n, op="GET", keys=[b"k"], pages=[0]) for n in range(3000)]
    worker.fd_socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        while packets:
            worker.fd_socket.send(packets[0])
            del packets[0]
    worker.fd_socket.settimeout(60)
    threading.Thread(target=lambda: list(map(worker.fd_socket.send, packets))).start()
    assert sorted(reply_to(worker).id for _ in range(3000)) == list(range(3000))


BAD_PACKETS = {
    "a packet begins with b'X'": b"X",
    "a packet begins with b'F'": b"F",
    "a packet begins with b'R'": b"R",
    "an L packet follows no request": again(1, 0),
    "its request is no TransferRequest": b"T\xff",
    "a packet has over 32768 bytes": b"P" * 40000,
}


@pytest.mark.parametrize("cause", BAD_PACKETS)
def test_any_other_packet_ends_the_attachment_and_the_log_says_why(daemon, worker, cause):
    before = len(daemon.log)
    worker.fd_socket.send(BAD_PACKETS[cause])
    assert worker.fd_socket.recv(1) == b""
    wait_until(lambda: f"is cut off: {cause}" in daemon.log[before:])


def test_a_request_without_an_end_is_cut_off(worker):
    with pytest.raises(ConnectionError):
        for _ in range(1400):
            worker.fd_socket.send(b"P" * (1 << 15), socket.MSG_NOSIGNAL)


def test_a_worker_that_dies_with_its_replies_unread_is_let_go(daemon, worker, name):
    worker.fd_socket.settimeout(0.3)
    with pytest.raises(TimeoutError):
        while True:
            worker.fd_socket.send(b"T" + request(op="GET", keys=[b"k"], pages=[0]))
    worker.fd_socket.close()
    wait_until(lambda: all(row.model != name for row in daemon.status().workers))


def test_a_workers_status_has_only_the_fields_that_were_checked(daemon, name):
    with RawWorker(daemon.socket) as raw:
        attach = raw.attach_request(name)
        attach.shard.MergeFromString(b"\x10\x01\xfa\x07\x07unknown")
        daemon.call("Attach", attach)
        (row,) = (row for row in daemon.status().workers if row.model == name)
    assert row.shard.SerializeToString() == b"\x10\x01"
