"""A dropped connection closes without the garbage collector, which an idle daemon never runs.

A call keeps its socket open for as long as it lives, and failed ones once lay in reference cycles.
"""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

import kvd
from tests.daemons import free_port, wait_until
from tests.peer.nodes import Blocks, started
from tests.peer.relay import Relay

NO_COLLECTOR = "import gc; gc.disable(); gc.enable = gc.collect = lambda *_: 0"


@pytest.fixture(scope="module")
def trio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(NO_COLLECTOR)
    env = {"PYTHONPATH": f"{folder}:{os.environ.get('PYTHONPATH', '')}"}
    with ExitStack() as stack:
        address = f"127.0.0.1:{free_port()}"
        relay = stack.enter_context(Relay(address))
        source, reader = started(
            stack,
            {"peer_listen": address, "peer_advertise": relay.address},
            {"peer_listen": None, "peer_timeout": 3, "env": env},
        )
        yield source, relay, reader


def succeeds(source, relay, reader):
    blocks = Blocks(2)
    assert reader.fetches(blocks, source.offer(blocks))


def is_refused(source, relay, reader):
    with pytest.raises(kvd.PullFailed, match="another model"):
        reader.pull(Blocks(2), source.offer(Blocks(2))).result(60)


def fails_in_transfer(source, relay, reader):
    relay.edits["written"] = lambda message: setattr(message, "written", 1)
    with pytest.raises(kvd.PullFailed, match="number of bytes"):
        succeeds(source, relay, reader)


def is_given_up(source, relay, reader):
    blocks = Blocks(2)
    ticket = source.client.lease(blocks.model, blocks.keys, pending=True).ticket
    with kvd.connect(reader.socket) as client:
        client.pull(blocks.model, blocks.keys, ticket)
        reader.wait_for_pulls(1, on="blocks")
    reader.wait_for_pulls(0, on="blocks")


def falls_silent(source, relay, reader):
    blocks = Blocks(2)
    ticket = source.offer(blocks)
    source.pause()
    try:
        with pytest.raises(kvd.PullFailed, match="silent"):
            reader.pull(blocks, ticket).result(60)
    finally:
        source.resume()


def breaks(source, relay, reader, at="offer"):
    relay.edits[at] = end_the_call
    with pytest.raises(kvd.PullFailed, match="connection failed"):
        succeeds(source, relay, reader)


def breaks_in_transfer(source, relay, reader):
    breaks(source, relay, reader, at="written")


def is_a_release_that_fails(source, relay, reader):
    with pytest.raises(kvd.PullFailed, match="left to expire"):
        reader.client.release(source.offer(Blocks(2)))


def end_the_call(_):
    raise RuntimeError("the relay ends the call")


def is_connected_to(relay):
    remote_and_state = f":{int(relay.address.rpartition(':')[2]):04X} 01 "  # established
    return any(remote_and_state in table.read_text() for table in Path("/proc/net").glob("tcp*"))


@pytest.mark.parametrize(
    "call",
    [
        succeeds,
        is_refused,
        fails_in_transfer,
        is_given_up,
        falls_silent,
        breaks,
        breaks_in_transfer,
        is_a_release_that_fails,
    ],
)
def test_no_call_keeps_a_dropped_connection_open(trio, call):
    relay = trio[1]
    relay.edits.clear()
    succeeds(*trio)
    assert is_connected_to(relay)
    call(*trio)
    breaks(*trio)  # this drops the connection, if the call has not
    wait_until(lambda: not is_connected_to(relay), "the connection to close", timeout=10)
