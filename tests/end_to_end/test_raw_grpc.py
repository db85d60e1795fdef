"""The daemon as any gRPC client sees it. It trusts nothing that kvd's own client checks."""

import fcntl
import os
import socket

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import kvd
from kvd.v1 import kvd_pb2 as pb
from kvd.v1.kvd_pb2_grpc import KvdStub
from tests.oracle import all_read, deployment, whole_kv
from tests.raw import RawWorker, raw_model


@pytest.fixture
def stub(daemon):
    with daemon.channel() as channel:
        yield KvdStub(channel)


def refusal(call, request):
    with pytest.raises(grpc.RpcError) as error:
        call(request)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return error.value.details()


def test_health_and_reflection(daemon):
    with daemon.channel() as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        assert "kvd.v1.Kvd" in ProtoReflectionDescriptorDatabase(channel).get_services()


def test_inline_bytes_meet_tensors(stub, client, name):
    model = kvd.Model(name, block_tokens=4, layers=2, kv_heads=2, head_dim=8, dtype=torch.float32)
    kv, keys = whole_kv(2, 12, 2, 8), model.keys(range(12))
    blocks = kv.view(2, 2, 3, 4, 2, 8).permute(2, 0, 1, 3, 4, 5).numpy()  # BLKNHD
    stub.Put(pb.PutRequest(blocks={"model": raw_model(name), "keys": keys}, data=blocks.tobytes()))
    assert all_read(client, deployment(model, tp=2, layout="KBHND"), kv)
    wanted = pb.Inline(
        model=raw_model(name),
        keys=[*keys[:2], b"absent", keys[2]],
        shard={"tp_rank": 1, "tp_size": 2},
        layout="BLNKD",
    )
    reply = stub.Get(pb.GetRequest(blocks=wanted))
    assert reply.loaded == 2
    assert reply.data == blocks[:2, :, :, :, 1].transpose(0, 1, 3, 2, 4).tobytes()


def test_an_inline_tail_and_a_block_over_4_mib(stub, name):
    blocks = pb.Inline(model=raw_model(name, head_dim=40_000), keys=[b"k"], tail=3)
    data = np.arange(2 * 2 * 4 * 2 * 40_000, dtype=np.int32).reshape(2, 2, 4, -1)
    stub.Put(pb.PutRequest(blocks=blocks, data=data.tobytes()))
    data[:, :, 3] = 0
    assert stub.Get(pb.GetRequest(blocks=blocks)).data == data.tobytes()


def test_bad_inline_requests(stub, name):
    def put(data=bytes(1024), **change):
        blocks = {"model": raw_model(name), "keys": [b"k"]} | change
        return refusal(stub.Put, pb.PutRequest(blocks=blocks, data=data))

    assert "data has 5 bytes; give 1024" in put(b"short")
    assert "a key has 0 bytes" in put(keys=[b""])
    assert "must start with B" in put(layout="LBKNHD")
    assert "tail is 9" in put(tail=9)
    assert "name is empty" in put(model={})
    assert "dtype 'real' is unknown" in put(model=raw_model(name, dtype="real"))
    huge = {"model": raw_model(name, head_dim=1 << 30), "keys": [b"k"]}
    assert "fewer at a time" in refusal(stub.Get, pb.GetRequest(blocks=huge))
    assert stub.Lookup(pb.Blocks(model=raw_model(name), keys=[b"k"])).count == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"offset": 4}, "ends at byte"),
        ({"offset": 2**64 - 1}, "ends at byte"),
        ({"strides": [2**64 - 1024, 512, 256, 64, 32, 4]}, "ends at byte"),
        ({"shape": [9, 2, 2, 4, 2, 8]}, "ends at byte"),
        ({"shape": [8, 2, 2, 4, 1, 8]}, "H=1"),
        ({"shape": [0, 2, 2, 4, 2, 8]}, "none empty"),
        ({"strides": [4]}, "a stride for each"),
        ({"memory": 1}, "memory 1"),
        ({"dtype": "int32"}, "dtype 'int32'"),
    ],
    ids=str,
)
def test_tensors_must_lie_in_their_memory(daemon, stub, name, change, cause):
    with RawWorker(daemon.socket) as worker:
        assert cause in refusal(stub.Attach, worker.attach_request(name, **change))


def test_memory_that_could_shrink_is_refused(daemon, stub, name, tmp_path):
    (tmp_path / "plain").write_bytes(bytes(8192))
    unsealed, frozen = os.memfd_create("a"), os.memfd_create("b", os.MFD_ALLOW_SEALING)
    os.ftruncate(unsealed, 8192)
    os.ftruncate(frozen, 8192)
    fcntl.fcntl(frozen, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE)
    for fd in (unsealed, frozen, os.open(tmp_path / "plain", os.O_RDWR)):
        with RawWorker(daemon.socket, fd) as worker:
            assert "F_SEAL_SHRINK" in refusal(stub.Attach, worker.attach_request(name))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pages": [0, 8]}, "page 8 is out of range"),
        ({"pages": [0, -(2**63)]}, "out of range"),
        ({"pages": [1]}, "1 pages are given for 2 keys"),
        ({"pages": [1, 1]}, "named twice"),
        ({"keys": [b"a", bytes(65)]}, "65 bytes"),
        ({"keys": [b"a"] * 300_000}, "over the limit"),
        ({"layers": [2**32 - 1]}, "not attached"),
        ({"tail": 0}, "tail is 0"),
        ({"op": 7}, "op is 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_transfers_copy_nothing(daemon, stub, name, change, cause):
    with RawWorker(daemon.socket) as worker:
        stub.Attach(worker.attach_request(name))
        good = {"keys": [b"a", b"b"], "pages": [0, 1]}
        worker.memory[:2048] = b"\1" * 2048
        assert worker.transfer(stub, op="PUT", **good).result == pb.TransferReply.DONE
        worker.memory[:2048] = bytes(2048)
        reply = worker.transfer(stub, **good | {"op": "GET"} | change)
        assert reply.result == reply.INVALID and cause in reply.message
        assert worker.memory[:] == bytes(8192)


def test_an_attachment_ends_with_its_side_socket(daemon, stub, name):
    with RawWorker(daemon.socket) as worker:
        request = worker.attach_request(name)
        stub.Attach(request)
        assert "has been used" in refusal(stub.Attach, request)
        worker.fd_socket.shutdown(socket.SHUT_WR)
        assert worker.fd_socket.recv(1) == b""
        reply = worker.transfer(stub, op="PUT", keys=[b"a"], pages=[0])
        assert reply.result == reply.UNAVAILABLE and "attach again" in reply.message
