"""Two tenants and the operator on one daemon, with the same models and keys."""

import fcntl
import os
import socket
from contextlib import ExitStack

import grpc
import pytest
import torch

import kvd
from kvd.daemon.watch.calls import MAX_WATCHERS
from kvd.v1 import kvd_pb2 as pb
from kvd.v1.kvd_pb2_grpc import KvdStub
from tests import oracle
from tests.blocks import View
from tests.daemon.helpers import run_kvd
from tests.daemons import wait_until
from tests.end_to_end.tenants.helpers import count, twin
from tests.peer.nodes import Blocks
from tests.raw import RawWorker

EVERYONE = ("", "red", "blue")


def put_twins(host, count=2):
    blocks = Blocks(count)
    twins = {tenant: twin(blocks, mark) for mark, tenant in enumerate(EVERYONE)}
    for tenant, own in twins.items():
        host[tenant].put(own)
    return twins


def holders(host, blocks):
    """Who has the blocks, in each tier."""
    places = {t: host[t].client.locate(blocks.model, blocks.keys) for t in EVERYONE}
    return [[t for t in EVERYONE if any(places[t][tier]["default"])] for tier in ("pool", "disk")]


def flush(view):
    assert not view.call("Flush", pb.FlushRequest()).unwritten_blocks


def test_the_same_keys_are_other_blocks(host, name):
    model = kvd.Model(name, block_tokens=4, layers=2, kv_heads=2, head_dim=8, dtype=torch.float32)
    kvs = {tenant: oracle.whole_kv(2, 8, 2, 8, seed=seed) for seed, tenant in enumerate(EVERYONE)}
    for tenant, kv in kvs.items():
        assert host[tenant].client.lookup(model, model.keys(range(8))) == 0
        oracle.put_all(host[tenant].client, [oracle.Worker(model)], kv)
    for tenant, kv in kvs.items():
        assert oracle.all_read(host[tenant].client, [oracle.Worker(model)], kv)


def test_a_watch_tells_only_its_tenants_blocks(host):
    blocks, first, second = Blocks(4), slice(0, 1), slice(2, 3)
    host["red"].put(blocks, first)
    with host["blue"].client.watch(blocks.model) as watch:
        view = View(watch).sync()
        for tenant in ("red", ""):
            host[tenant].put(blocks)
        host["blue"].put(blocks, second)
        view.until_stored(blocks.keys[2])
        assert {key for *_, key in view.blocks} == {blocks.keys[2]}


def test_a_tenant_cannot_use_up_anothers_watchers(host):
    model = Blocks(1).model
    with ExitStack() as stack:
        for tenant in ["red"] * MAX_WATCHERS + ["blue"]:
            assert next(stack.enter_context(host[tenant].client.watch(model))).kind == "synced"
        with pytest.raises(kvd.PoolFull), host["red"].client.watch(model) as watch:
            next(watch)


def test_remove_and_clear_reach_only_their_tenant(host):
    blocks = put_twins(host)[""]
    flush(host)
    assert host["red"].client.remove(blocks.model, blocks.keys) == 2
    assert holders(host, blocks) == [["", "blue"]] * 2
    for other in ("", "blue"):
        with pytest.raises(grpc.RpcError, match="reaches only the tenant red"):
            host["red"].call("Clear", pb.ClearRequest(tenant=other))
    assert host["red"].call("Clear", pb.ClearRequest(model=blocks.model.name)).blocks == 0
    reply = host["blue"].call("Clear", pb.ClearRequest())
    assert (reply.blocks, reply.disk_blocks) == (2, 2)
    assert holders(host, blocks) == [[""]] * 2


def test_the_operator_clears_one_tenant_or_all(host):
    blocks = put_twins(host)[""]
    flush(host)
    refused = run_kvd("clear", "--tenant", "Red", "--socket", host.socket)
    assert refused.returncode and "it has red, blue" in refused.stderr
    assert "dropped 2 blocks" in run_kvd("clear", "--tenant", "red", "--socket", host.socket).stdout
    assert holders(host, blocks) == [["", "blue"]] * 2
    host.call("Clear", pb.ClearRequest(tenant=""))
    assert holders(host, blocks) == [["blue"]] * 2
    host.clear()
    assert holders(host, blocks) == [[], []]


def test_a_retention_is_its_tenants(host):
    blocks = Blocks(2)
    for tenant in ("red", "blue"):
        assert host[tenant].client.retain(blocks.model, blocks.keys, "chat", ttl=3600) == 2
    for tenant in ("", "red"):
        host[tenant].client.unretain(blocks.model, "chat")
    host["red"].clear()
    assert host.metric("kvd_retentions") == 1
    host["blue"].clear()
    assert host.metric("kvd_retentions") == 0


@pytest.mark.parametrize(("owner", "other"), [("red", "blue"), ("red", ""), ("", "red")])
def test_a_ticket_does_not_cross(host, owner, other):
    blocks = Blocks(2)
    ticket = host[owner].offer(blocks)
    with pytest.raises(kvd.PullFailed, match="another tenant's"):
        host[other].pull(blocks, ticket).result(60)
    relabelled = ticket.replace(".red", "").replace("@", f"{other and '.'}{other}@")
    with pytest.raises(kvd.PullFailed, match="has ended"):
        host[other].pull(blocks, relabelled).result(60)
    for text in (ticket, relabelled):
        host[other].client.release(text)
        with pytest.raises(grpc.RpcError, match="has ended"):
            host[other].call("Renew", pb.RenewRequest(ticket=text))
    assert host[owner].fetches(blocks, ticket) and count(host[other], blocks) == 0
    host[owner].client.release(ticket)
    assert not host.status().leases


def test_an_attachment_does_not_cross(host, name):
    with (
        RawWorker(host["red"].socket) as worker,
        host["red"].channel() as own,
        host["blue"].channel() as other,
    ):
        with pytest.raises(grpc.RpcError, match="does not know this attachment"):
            KvdStub(other).Attach(worker.attach_request(name))
        KvdStub(own).Attach(worker.attach_request(name))
        put = {"op": pb.TransferRequest.PUT, "keys": [b"k"], "pages": [0]}
        assert worker.transfer(KvdStub(other), **put).result == pb.TransferReply.UNAVAILABLE
        assert worker.transfer(KvdStub(own), **put).result == pb.TransferReply.DONE
    assert [(row.tenant, row.blocks) for row in host.status().models] == [("red", 1)]


def sparse_memfd(size):
    fd = os.memfd_create("sparse", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, size)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return fd


@pytest.mark.parametrize(("size", "memories", "most"), [(8192, 2048, 8), (17 << 40, 1, 0)])
def test_a_tenant_cannot_use_up_the_daemons_mappings(host, name, size, memories, most):
    def attach(tenant, size, memories):
        worker = stack.enter_context(RawWorker(host[tenant].socket, sparse_memfd(size)))
        request = worker.attach_request(name)
        request.memories.extend([request.memories[0]] * (memories - 1))
        host[tenant].call("Attach", request)
        return worker.fd_socket

    with ExitStack() as stack:
        attached = [attach("red", size, memories) for _ in range(most)]
        with pytest.raises(grpc.RpcError, match="the limits are 16384 and 16"):
            attach("red", size, 1)
        for fd_socket in (*attached, attach("blue", 8192, 1)):
            fd_socket.shutdown(socket.SHUT_WR)
            assert not fd_socket.recv(1)
        attach("red", 8192, 1)


@pytest.mark.skipif(os.geteuid(), reason="it needs to be another user")
def test_a_tenant_of_another_user_cannot_attach_by_cuda_handles(host, name):
    side = f"{host['red'].socket}.side"
    for path in (host.folder, host.folder / "red", side):
        os.chmod(path, 0o777)
    os.seteuid(65534)
    try:
        worker = RawWorker(host["red"].socket)
    finally:
        os.seteuid(0)
    with worker:
        request = worker.attach_request(name)
        request.memories[0].cuda.handle = bytes(64)
        with pytest.raises(grpc.RpcError, match="cannot attach by CUDA IPC handles"):
            host["red"].call("Attach", request)


def test_status_shows_a_tenant_only_itself_and_the_operator_all(host):
    own, others = Blocks(3), Blocks(2)
    with ExitStack() as stack:
        for tenant, blocks in (("red", own), ("blue", others), ("", others)):
            stack.callback(host[tenant].client.release, host[tenant].offer(blocks))
            worker = stack.enter_context(RawWorker(host[tenant].socket))
            host[tenant].call("Attach", worker.attach_request(blocks.model.name))
        flush(host)
        red, whole = host["red"].status(), host.status()
        shown = run_kvd("status", "--socket", host["red"].socket).stdout

    assert own.model.name in shown
    for secret in (others.model.name, "blue", str(host.flags["disk_path"])):
        assert secret not in str(red) + shown
    for rows in (red.models, red.disk_models, red.workers, red.leases):
        assert [row.model for row in rows] == [own.model.name]
    pool = red.pool
    assert (pool.capacity_bytes, pool.stored_bytes, pool.blocks) == (16 << 20, own.size, 3)
    assert pool.leased_bytes == own.size

    assert [(t.name, t.share_bytes >> 20, t.blocks, t.leases) for t in whole.tenants] == [
        ("", 40, 2, 1),
        ("red", 16, 3, 1),
        ("blue", 8, 2, 1),
    ]
    assert sorted(row.tenant for row in whole.models) == sorted(EVERYONE)
    assert host.metric("kvd_tenant_stored_bytes", tenant="red") == own.size
    assert host.metric("kvd_tenant_stored_bytes") == host.status().pool.stored_bytes
    assert host.metric("kvd_tenant_share_bytes", tenant="blue") == 8 << 20
    assert host.metric("kvd_tenant_disk_bytes", tenant="red") >= own.size
    wait_until(lambda: not host.status().leases)


def test_evictions_are_counted_for_the_tenant_that_loses_the_blocks(hosts):
    host, kept, flood = hosts[1], Blocks(2), [Blocks(8, kib=1024) for _ in range(10)]
    host.clear()
    before = {t: host.metric("kvd_tenant_evictions_total", tenant=t) for t in ("red", "green")}
    host["red"].put(kept)
    for blocks in flood:
        host["green"].put(blocks)
    lost = {t: host.metric("kvd_tenant_evictions_total", tenant=t) - n for t, n in before.items()}
    assert lost == {"red": 0, "green": 80 - host["green"].status().pool.blocks}
    assert lost["green"] >= 16 and host["red"].has(kept)
    host.clear()


def test_a_daemon_without_tenants_shows_none(daemon):
    assert not daemon.status().tenants
    refused = run_kvd("clear", "--tenant", "red", "--socket", daemon.socket)
    assert refused.returncode and "no tenant 'red'" in refused.stderr
