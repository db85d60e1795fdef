"""`client.watch` and `client.locate`, against real daemons."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

import kvd
from kvd.v1 import kvd_pb2 as pb
from tests.blocks import BLOCK, View, group_of, keys_of, model_of, put
from tests.daemons import Daemon, wait_until


def test_a_block_is_told_once_it_is_whole_and_once_when_it_leaves(daemon, client, name):
    model = model_of(name, full=group_of(0), local=group_of(1, window=2))
    (a, b, half), (mark, end) = keys_of("block", 3), keys_of("mark", 2)
    with client.watch(model) as watch:
        view = View(watch).sync()
        put(daemon, model_of(f"{name}-other"), [a])
        put(daemon, model, [a, b, half], "full", tp=(0, 2))
        put(daemon, model, [mark], "local")
        assert view.until_stored(mark, group="local").blocks == {("pool", "local", mark)}
        put(daemon, model, [a, b], "full", tp=(1, 2))
        put(daemon, model, [a, b], "full")
        assert view.step()[:4] == ("stored", "pool", "full", [a, b])
        assert client.locate(model, [half, b, mark]) == {
            "pool": {"full": [False, True, False], "local": [False, False, True]}
        }
        client.remove(model, [a, half])
        assert view.step()[:4] == ("removed", "pool", "full", [a])
        daemon.call("Clear", pb.ClearRequest(model=name))
        put(daemon, model, [end], "full")
        assert view.until_stored(end, group="full").blocks == {("pool", "full", end)}


def test_keys_of_any_size(daemon, client, name):
    model, keys = model_of(name), [b"\0", b"a\0\0", bytes(32), b"b" * 33, b"c" * 64]
    put(daemon, model, keys)
    with client.watch(model) as watch:
        hashed = {hashlib.sha256(key).digest() for key in keys[3:]}
        assert View(watch).sync().keys() == {*keys[:3], *hashed}


def test_a_cursor_goes_on_after_its_event(daemon, client, name):
    model, (old, first, second) = model_of(name), keys_of("block", 3)
    put(daemon, model, [old])
    with client.watch(model) as watch:
        in_snapshot = next(watch).cursor
    with client.watch(model, snapshot=False) as watch:
        assert next(watch).kind == "synced"
        put(daemon, model, [first])
        event = next(watch)
    assert event.keys == [first]
    put(daemon, model, [second])
    with client.watch(model, cursor=event.cursor) as watch:
        assert [next(watch).keys, next(watch).keys] == [[], [second]]
    for cursor in (in_snapshot, b"nonsense", event.cursor[:8] + b"\xff" * 8):
        with client.watch(model, cursor=cursor) as watch:
            view = View(watch).sync()
        assert (view.marks, view.keys()) == (["lost", "synced"], {old, first, second})


def test_a_block_that_locate_saw_is_told_when_it_leaves(daemon, client, name):
    """It may come and go within one batch, which a watcher alone would never hear of."""
    model, keys = model_of(name), keys_of("block", 1)
    with client.watch(model) as watch:
        assert next(watch).kind == "synced"
        put(daemon, model, keys)
        assert client.locate(model, keys)["pool"]["default"] == [True]
        client.remove(model, keys)
        assert [next(watch).kind, next(watch).kind] == ["stored", "removed"]


def test_closing_wakes_the_reader(daemon, name):
    with kvd.connect(daemon.socket, timeout=60) as client, ThreadPoolExecutor(1) as thread:
        first, second = (client.watch(model_of(name)) for _ in range(2))
        assert next(first).kind == next(second).kind == "synced"
        rest = thread.submit(list, first)
        first.close()
        assert rest.result(60) == []
        rest = thread.submit(list, second)
        client.close()
        assert "client is closed" in str(rest.exception(60))


def test_watchers_are_limited(daemon, client, name):
    model = model_of(name)
    wait_until(lambda: not daemon.metric("kvd_watchers"))
    with ExitStack() as stack:
        for _ in range(64):
            next(stack.enter_context(client.watch(model)))
        with pytest.raises(kvd.PoolFull, match="64 watchers"):
            next(client.watch(model))
    wait_until(lambda: not daemon.metric("kvd_watchers"))


def test_bad_arguments(client, name):
    with pytest.raises(kvd.InvalidRequest, match="cursor must be of type bytes, not str"):
        client.watch(model_of(name), cursor="0")
    with pytest.raises(kvd.InvalidRequest, match="model must be of type Model, not str"):
        client.watch(name)
    with pytest.raises(kvd.InvalidRequest, match="list of bytes"):
        client.locate(model_of(name), b"key")
    groups = {f"group-{layer}": group_of(layer) for layer in range(256)}
    with pytest.raises(kvd.InvalidRequest, match=r"keys times groups.*send fewer"):
        client.locate(model_of(name, **groups), keys_of("block", 8193))


def test_evictions_and_a_restart(tmp_path):
    model, keys = model_of("m"), keys_of("block", 200)
    with (
        Daemon(pool_size=64 * BLOCK, pool_file=tmp_path / "pool") as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        view = View(client.watch(model)).sync()
        for start in range(0, 200, 20):
            put(daemon, model, keys[start : start + 20])
        there = {key for key in keys if client.lookup(model, [key])}
        assert view.until_stored(keys[-1]).keys() == there and len(there) == 64
        assert daemon.stop() == 0
        with pytest.raises(kvd.Unavailable):
            view.step()
        daemon.start()
        view.watch = client.watch(model, cursor=view.cursor)
        assert (view.sync().marks, view.keys()) == (["synced", "lost", "synced"], there)
        assert daemon.metric("kvd_watch_losses_total") == 1
        assert "Traceback" not in daemon.log


def test_a_reader_that_has_stopped_holds_up_no_put_on_its_own_connection(name):
    """More changes than the journal and gRPC's buffers hold together."""
    model, page = model_of(name, 2), kvd.shared_empty((1, 1, 2, 1), dtype=torch.uint8)
    with Daemon(pool_size="16MiB") as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        cache, view = client.attach(model, [page], layout="BNHD"), View(client.watch(model)).sync()
        for number in range(64):
            keys = keys_of(number, 8192)
            cache.put(keys, [0] * len(keys)).result()
            client.locate(model, keys[:1])  # so that no block comes and goes within one batch
        while (event := next(view.watch)).kind != "lost":
            assert keys[-1] not in event.keys
        assert view.sync().keys() == set(keys)
        assert daemon.metric("kvd_watch_losses_total") == 1
