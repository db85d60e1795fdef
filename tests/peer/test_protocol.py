"""Each side checks what the other says. Damage ends one pull, and neither daemon."""

import hashlib
import os
import queue
import random
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

import kvd
from kvd.v1 import peer_pb2 as pb
from tests.daemons import free_port, wait_until
from tests.peer.nodes import Blocks, started
from tests.peer.relay import Relay


@pytest.fixture(scope="module")
def trio():
    with ExitStack() as stack:
        address = f"127.0.0.1:{free_port()}"
        relay = stack.enter_context(Relay(address))
        reading = {"peer_listen": None, "peer_data_ports": "30100-30123", "peer_timeout": 60}
        source, reader = started(
            stack,
            {"peer_listen": address, "peer_advertise": relay.address, "peer_transport": "UCX"},
            reading | {"pool_size": "4MiB", "peer_max_pulls": 2},
        )
        yield source, relay, reader


@pytest.fixture
def between(trio):
    """(blocks, ticket). Afterwards the undamaged pull must work, and all memory come back."""
    source, relay, reader = trio
    blocks = Blocks(4)
    ticket = source.offer(blocks)
    yield blocks, ticket
    relay.edits.clear()
    assert reader.fetches(blocks, ticket)
    source.client.release(ticket)
    for node in (source, reader):
        node.wait_empty()
        node.check_health()


def setting(path, value):
    """An edit that sets the field at a dotted path. Numbers index lists."""
    *steps, last = path.split(".")

    def edit(message):
        for step in steps:
            message = message[int(step)] if step.isdigit() else getattr(message, step)
        setattr(message, last, value)

    return edit


PIECE, COPY = "offer.groups.0.shapes.1.pieces.0.", "write.copies.0."
DAMAGE = [
    ("open.oldest_version", 5, "upgrade the older kvd"),
    ("open.timeout", float("nan"), "time-out"),
    ("open.ticket", "", "only tickets"),
    ("open.keys", b"short", "cut short"),
    ("open.keys", bytes(160), "wrong size"),
    ("open.key_count", 3, "number of keys"),
    ("open.key_count", 1 << 30, "too many keys"),
    ("open.model.block_tokens", 0, "block_tokens"),
    ("offer.version", 5, "upgrade the older kvd"),
    ("offer.groups.0.repeats", b"\xff" * 16, "other blocks"),
    ("offer.groups.0.kinds", bytes(12), "other blocks"),
    ("offer.groups.0.kinds", b"\xff" * 16, "other blocks"),
    (PIECE + "frame.heads", b"\x07", "out of bounds"),
    (PIECE + "frame.tokens", b"", "empty"),
    (PIECE + "layers", b"\x04", "does not fit"),
    (PIECE + "length", 5, "does not fit"),
    (PIECE + "order", "DNH", "does not fit"),
    (PIECE + "order", "LBHKND", "does not fit"),
    (PIECE + "page_tokens", 2, "does not fit"),
    (PIECE + "order", "NHD", "did not offer"),
    (PIECE + "packing.page_tokens", 3, "packing"),
    (COPY + "group", 1, "not offered"),
    (COPY + "region.layers", b"\x07", "out of bounds"),
    (COPY + "region.heads", b"\x01", "number of bytes"),
    (COPY + "keys", b"\xff" * 16, "out of range"),
    (COPY + "slots", bytes(8), "copy"),
    (COPY + "slots", (4096).to_bytes(8, "little") * 4, "NIXL failed"),
    ("write.lanes.0.metadata", b"", "corrupt"),
    ("written", 1, "number of bytes"),
]


@pytest.mark.parametrize(("path", "value", "cause"), DAMAGE, ids=[row[0] for row in DAMAGE])
def test_a_damaged_message_fails_the_pull(trio, between, path, value, cause):
    _, relay, reader = trio
    blocks, ticket = between
    relay.edits[path.partition(".")[0]] = setting(path, value)
    with pytest.raises(kvd.PullFailed, match=cause):
        reader.pull(blocks, ticket).result(60)
    assert reader.client.lookup(blocks.model, blocks.keys) == 0


@pytest.mark.parametrize("order", [[], [0, 1, 0]])
def test_no_lane_or_one_twice_fails_the_pull(trio, between, order):
    _, relay, reader = trio

    def reorder(message):
        lanes = pb.Write(lanes=[message.write.lanes[i] for i in order])
        message.write.ClearField("lanes")
        message.write.MergeFrom(lanes)

    relay.edits["write"] = reorder
    with pytest.raises(kvd.PullFailed, match="lanes"):
        reader.pull(*between).result(60)


def test_a_newer_reader_is_served_in_the_version_that_both_have(trio, between):
    _, relay, reader = trio

    def newer(message):
        message.open.newest_version = 7
        message.open.MergeFromString(b"\xf8\x07\x01")  # a field that this release does not know

    relay.edits["open"] = newer
    assert reader.fetches(*between)


@pytest.mark.parametrize("parts", [[1], [2, 2]], ids=["too few", "too many"])
def test_parts_must_add_up_to_the_keys_that_were_announced(trio, between, parts):
    _, relay, reader = trio
    said = []
    relay.edits["open"] = lambda message: said.append(message.SerializeToString())
    assert reader.fetches(*between)
    first = pb.FromReader.FromString(said[0])
    key = first.open.keys[:40]
    first.open.keys, first.open.key_count = key, 4
    messages = [first, *(pb.FromReader(more_keys=key * count) for count in parts)]
    (reply,) = relay.source.Read(iter(messages), timeout=60)
    assert "number of keys" in reply.failure


def test_corrupt_agent_metadata_never_reaches_nixl(trio, between):
    _, relay, reader = trio
    rng = random.Random(0)

    def flip(message):
        data = bytearray(message.write.lanes[-1].metadata)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        message.write.lanes[-1].metadata = bytes(data)

    def replace(message):
        message.write.lanes[-1].metadata = rng.randbytes(300)
        message.write.lanes[-1].checksum = hashlib.sha256(message.write.lanes[-1].metadata).digest()

    for edit, cause in [(flip, "metadata that is corrupt")] * 8 + [(replace, "NIXL failed")]:
        relay.edits["write"] = edit
        with pytest.raises(kvd.PullFailed, match=cause):
            reader.pull(*between).result(60)


def a_port_for_each_lane():
    """Below the range from which the kernel gives ports to connections."""
    for first in range(20000, 30000, 2):
        with suppress(OSError), socket.socket() as one, socket.socket() as other:
            one.bind(("127.0.0.1", first))
            other.bind(("127.0.0.1", first + 1))
            return f"{first}-{first + 1}"


def test_a_late_write_does_not_reach_the_next_agent_on_the_same_port(trio, between, stack):
    source, relay, _ = trio
    same_ports = {"UCX_TCP_PORT_RANGE": a_port_for_each_lane()}
    (reader,) = started(stack, {"peer_listen": None, "pool_size": "4MiB", "env": same_ports})
    said = []

    def keep(message):
        said.append(pb.FromReader.FromString(message.SerializeToString()))
        if message.HasField("write"):
            message.write.lanes[-1].checksum = b""

    relay.edits.update(open=keep, write=keep)
    with pytest.raises(kvd.PullFailed):
        reader.pull(*between).result(60)
    relay.edits.clear()
    reader.wait_empty()
    next_owners = Blocks(48)
    ticket = source.offer(next_owners)
    assert reader.fetches(next_owners, ticket)
    source.client.release(ticket)

    said[0].open.timeout = 0.5
    outbox = queue.SimpleQueue()
    replies = relay.source.Read(iter(outbox.get, None))
    for message in said:
        outbox.put(message)
        if message.HasField("open"):
            next(reply for reply in replies if reply.HasField("offer"))
    kinds = {reply.WhichOneof("kind") for reply in replies}
    outbox.put(None)
    assert reader.has(next_owners)
    assert "failure" in kinds and "written" not in kinds
    assert source.metric("kvd_peer_failed_reads_total")


def test_failures_leave_no_threads_descriptors_or_ports(trio):
    source, relay, reader = trio
    blocks = Blocks(1)
    ticket = source.offer(blocks)
    relay.edits["written"] = setting("written", 1)

    def after_failures(count):
        for _ in range(count):
            with pytest.raises(kvd.PullFailed, match="another number of bytes"):
                reader.pull(blocks, ticket).result(60)
        reader.wait_empty()
        return [
            len(os.listdir(f"/proc/{node.process.pid}/{kind}"))
            for node in (source, reader)
            for kind in ("fd", "task")
        ]

    before = after_failures(1)
    after_failures(16)
    relay.edits.clear()
    source.client.release(ticket)
    # gRPC's own threads and connections come and go, but not one for each failure.
    wait_until(
        lambda: all(a < b + 8 for a, b in zip(after_failures(0), before, strict=True)), timeout=10
    )


def test_a_pull_that_has_begun_outlives_a_pending_lease(trio):
    source, relay, reader = trio
    blocks = Blocks(2)
    lease = source.client.lease(blocks.model, blocks.keys, pending=True)
    source.put(blocks, slice(1))
    reader.put(blocks, slice(1, 2))
    relay.edits["greeting"] = relay.edits["written"] = lambda _: lease.release()
    try:
        assert reader.fetches(blocks, lease.ticket)
    finally:
        relay.edits.clear()


def test_pulls_past_the_bound_wait_and_quarantine_outlasts_healthy_pulls(trio, source):
    slow, relay, reader = trio
    go_on, arrivals = threading.Event(), []

    def hold_up(message):
        arrivals.append(message)
        if len(arrivals) == 2:
            message.written = 1
        else:
            go_on.wait(60)

    relay.edits["written"] = hold_up
    batches = [Blocks(4) for _ in range(4)]
    tickets = [slow.offer(blocks) for blocks in batches]
    other = Blocks(4)
    other_ticket = source.offer(other)
    try:
        pulls = [reader.pull(batches[0], tickets[0])]
        wait_until(lambda: arrivals)
        with pytest.raises(kvd.PullFailed):
            reader.pull(batches[1], tickets[1]).result(60)
        pulls += [reader.pull(*pair) for pair in zip(batches[2:], tickets[2:], strict=True)]
        reader.wait_for_pulls(1, on="turn")
        assert reader.fetches(other, other_ticket)
        # The first pull still needs the agent through which the failed one could be written to.
        assert reader.status().pool.quarantined_bytes == batches[1].size
    finally:
        go_on.set()
        relay.edits.clear()
    for pull in pulls:
        pull.result(60).release()
    assert all(reader.has(batches[i]) for i in (0, 2, 3))
    slow.client.release(tickets)
    reader.wait_empty()


def test_a_block_that_is_removed_after_the_offer_is_not_sent(trio):
    source, relay, reader = trio
    blocks = Blocks(4)
    ticket = source.offer(blocks)
    relay.edits["write"] = lambda _: source.client.remove(blocks.model, blocks.keys[:1])
    with pytest.raises(kvd.PullFailed, match="has removed a block"):
        reader.pull(blocks, ticket).result(60)
    relay.edits.clear()
    source.client.release(ticket)
    assert reader.client.lookup(blocks.model, blocks.keys) == 0
