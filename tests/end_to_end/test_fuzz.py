"""Seeded nonsense in requests and on the fd socket: each gets a refusal, and none does harm."""

import os
import random
import socket
from contextlib import suppress

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from kvd.v1 import kvd_pb2 as pb
from kvd.v1.kvd_pb2_grpc import KvdStub
from tests.daemons import Daemon, wait_until
from tests.raw import RawWorker, raw_model

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500))
NUMBERS = [0, 1, 2, 3, 4, 5, 8, 63, 64, 65, 4095, 4096, 2**15, 2**16, 2**30, 2**31, 2**32 - 1]
WIDE = [*NUMBERS, 2**40, 2**62, 2**63 - 1]
VALUES = {
    Field.TYPE_UINT32: NUMBERS,
    Field.TYPE_UINT64: [*WIDE, 2**63, 2**64 - 1],
    Field.TYPE_INT64: [*WIDE, -1, -(2**63)],
    Field.TYPE_ENUM: [0, 1, 2, 9],
    Field.TYPE_BOOL: [False, True],
    Field.TYPE_DOUBLE: [0.0, -1.0, 1e-300, 0.01, 1e300, float("inf"), float("nan")],
    Field.TYPE_BYTES: [b"", b"a", b"b", bytes(16), bytes(33), bytes(65), bytes(512)],
    Field.TYPE_STRING: ["", "B", "BD", "BLKHND", "DHNKLB", "BBD", "uint8", "\0\n%s", "é" * 9000],
}


def mutate(rng, message):
    """Change one field, somewhere."""
    field = rng.choice(list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    listed = hasattr(value, "append")
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.type == Field.TYPE_MESSAGE:
        if listed:
            value = rng.choice(value) if value and rng.random() < 0.8 else value.add()
        mutate(rng, value)
    elif not listed:
        setattr(message, field.name, rng.choice(VALUES[field.type]))
    elif value and rng.random() < 0.6:
        value[rng.randrange(len(value))] = rng.choice(VALUES[field.type])
    else:
        value.append(rng.choice(VALUES[field.type]))


def mutated(rng, message):
    copy = type(message).FromString(message.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 4])):
        mutate(rng, copy)
    return copy


@pytest.fixture(scope="module")
def target():
    with Daemon(pool_size="1MiB") as daemon, daemon.channel() as channel:
        yield daemon, KvdStub(channel)


def assert_unharmed(daemon):
    wait_until(lambda: not daemon.status().workers and not daemon.status().pool.reserved_bytes)
    assert "Traceback" not in daemon.log, daemon.log[daemon.log.find("Traceback") :][:3000]


def try_call(method, request):
    """Whether it was accepted."""
    try:
        method(request, timeout=60)
    except grpc.RpcError as error:
        refusal = error.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "ABORTED")
        assert refusal or "attach again" in error.details(), (str(request)[:999], error.details())
        return False
    return True


def test_unary_requests(target):
    (daemon, stub), rng = target, random.Random(0)
    inline = {"model": raw_model("fuzz"), "keys": [b"a", b"b"], "shard": {}}
    blocks = {"model": raw_model("fuzz"), "keys": [b"a", b"b"], "shards": [{}]}
    seeds = [
        (stub.Put, pb.PutRequest(blocks=inline, data=bytes(2048))),
        (stub.Get, pb.GetRequest(blocks=inline)),
        (stub.Lookup, pb.Blocks(**blocks)),
        (stub.Lease, pb.LeaseRequest(blocks=blocks, ttl=0.01, pending=True)),
        (stub.Pull, pb.PullRequest(blocks=blocks)),
    ]
    drawn = (rng.choice(seeds) for _ in range(ROUNDS))
    accepted = [try_call(method, mutated(rng, seed)) for method, seed in drawn]
    assert 0.1 < sum(accepted) / ROUNDS < 0.9
    assert_unharmed(daemon)


def test_attachments_and_their_transfers(target):
    (daemon, stub), rng = target, random.Random(1)
    copies = 0
    for _ in range(ROUNDS // 3):
        with RawWorker(daemon.socket) as worker:
            if not try_call(stub.Attach, mutated(rng, worker.attach_request("fuzz"))):
                continue
            seed = pb.TransferRequest(attachment=worker.id, keys=[b"c", b"d"], pages=[7, 0])
            requests = []
            for seed.op in ("PUT", "GET") * 8:
                requests.append(mutated(rng, seed))
            replies = list(stub.Transfer(iter(requests), timeout=60))
            assert sorted(r.id for r in replies) == sorted(r.id for r in requests)
            copies += sum(reply.result == reply.DONE for reply in replies)
    assert copies > ROUNDS // 30
    assert_unharmed(daemon)


def test_a_worker_that_sends_its_own_socket_is_detached(target):
    with RawWorker(target[0].socket) as worker:
        socket.send_fds(worker.fd_socket, [b"F"], [worker.fd_socket.fileno()])
        worker.fd_socket.settimeout(60)
        assert worker.fd_socket.recv(1) == b""


def test_the_side_socket(target):
    (daemon, _), rng = target, random.Random(2)
    before, spare = daemon.descriptors, os.memfd_create("spare")
    for _ in range(ROUNDS // 10):
        with RawWorker(daemon.socket) as worker, suppress(ConnectionError):
            for _ in range(rng.randint(1, 12)):
                data = rng.choice([b"F", b"F", b"F", b"", b"FF", rng.randbytes(5000)])
                fds = [rng.choice([spare, worker.fd_socket.fileno()])] * rng.choice(
                    [0, 1, 250, 253]
                )
                socket.send_fds(worker.fd_socket, [data], fds)
    os.close(spare)
    wait_until(lambda: daemon.descriptors <= before, "the descriptors to be closed")
    assert_unharmed(daemon)
