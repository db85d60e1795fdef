"""Commands, restarts and faults, as an operator meets them."""

import json
import math
import os
import re
from pathlib import Path

import pytest

import kvd
from kvd.v1 import kvd_pb2 as pb
from tests.blocks import View
from tests.daemon.helpers import refusal, run_kvd
from tests.daemons import wait_until
from tests.end_to_end.disk.helpers import POOL, count, empty_pool, flush, put_on_disk, restart
from tests.peer.nodes import Blocks, Node


def test_the_commands_know_the_disk(node):
    blocks = Blocks(3)
    node.put(blocks)
    assert "is on disk" in run_kvd("flush", "--socket", node.socket).stdout
    empty_pool(node)
    text = run_kvd("status", "--socket", node.socket).stdout
    rows = [re.split(r"  +", line) for line in text.splitlines()]
    assert [blocks.model.name, "default", "3", "192 KiB"] in rows
    drives = json.loads(run_kvd("status", "--json", "--socket", node.socket).stdout)["drives"]
    assert [drive["path"] for drive in drives] == node.flags["disk_path"].split(",")
    assert [row[-1] for row in rows if row[0] in node.flags["disk_path"].split(",")] == ["ok"] * 2
    used = node.metric("kvd_disk_used_bytes")
    assert blocks.size <= used == sum(drive["used_bytes"] for drive in drives)
    assert used < node.metric("kvd_disk_capacity_bytes") <= 128 << 20
    cleared = run_kvd("clear", blocks.model.name, "--socket", node.socket).stdout
    assert cleared == "dropped 0 blocks from the pool, and 3 from the disk\n"
    assert count(node, blocks.model, blocks.keys) == 0


def test_flush_says_when_the_daemon_has_no_disk(old, daemon):
    for one in (old, daemon):
        refused = run_kvd("flush", "--socket", one.socket)
        assert refused.returncode == 1 and "has no disk" in refused.stderr
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT(.|\n)*no disk"):
        daemon.call("Flush", pb.FlushRequest())


def test_a_restart_keeps_what_was_flushed_and_not_what_was_removed(tmp_path):
    kept, cleared, removed = Blocks(12), Blocks(4), Blocks(4)
    first, second = tmp_path / "first", tmp_path / "second"
    with Node(pool_size=POOL, peer_listen=None, disk_path=first, disk_size="16MiB") as node:
        for blocks in (kept, cleared, removed):
            node.put(blocks)
        flush(node)
        node.call("Clear", pb.ClearRequest(model=cleared.model.name))
        assert node.client.remove(removed.model, removed.keys[2:]) == 2

        restart(node, disk_path=f"{second},{first}", disk_size="8MiB")
        view = View(node.client.watch(kept.model)).sync()
        view.until(lambda: view.keys("disk") == set(kept.keys))
        assert not view.keys("pool") and node.fetches(kept, None)
        assert [count(node, b.model, b.keys) for b in (cleared, removed)] == [0, 2]
        assert node.has(removed, slice(2))
        for folder in (first, second):
            assert sum(file.stat().st_size for file in folder.iterdir()) <= 8 << 20

        # Both drives vanish.
        for folder in (first, second):
            folder.rename(f"{folder}-gone")
            folder.touch()
        wait_until(lambda: not node.metric("kvd_disk_drive_up"), "the faults")
        assert all(drive.problem for drive in node.status().drives)
        view.until(lambda: not view.keys("disk"))
        node.put(cleared)
        assert node.fetches(cleared, None)
        failed = run_kvd("flush", "--timeout", "0.2", "--socket", node.socket)
        assert failed.returncode == 1
        assert re.search(rf"\d+ blocks left unwritten; {second}: ", failed.stderr)
        with pytest.raises(kvd.Unavailable, match=r"^the removal has not reached"):
            node.client.remove(kept.model, kept.keys[10:])

        for folder in (first, second):
            folder.unlink()
            Path(f"{folder}-gone").rename(folder)
        wait_until(lambda: node.metric("kvd_disk_drive_up") == 2, "the recovery")
        view.until(lambda: view.keys("disk") == set(kept.keys[:10]))
        view.watch.close()
        assert node.stop() == 0
        assert "Traceback" not in node.log


def test_damage_is_a_miss_and_a_metric_and_another_node_makes_up_for_it(other, node):
    blocks = Blocks(6)
    put_on_disk(other, blocks)
    empty_pool(other)
    before = other.metric("kvd_disk_corrupt_blocks_total")
    for number in (2, 4):
        flip_a_bit(other.flags["disk_path"] / "data", blocks.data[number][:16].tobytes())
    assert count(other, blocks.model, blocks.keys[:3]) == 2 and other.has(blocks, slice(2))
    assert other.metric("kvd_disk_corrupt_blocks_total") == before + 1
    node.put(blocks)
    wait_until(lambda: count(other, blocks.model, blocks.keys) == 6, "the pull")
    assert other.has(blocks)


def flip_a_bit(path, text):
    with open(path, "r+b", buffering=0) as file:
        file.seek(file.read().index(text))
        file.write(bytes([text[0] ^ 1]))
        os.fsync(file.fileno())


def test_a_flush_refuses_a_timeout_that_is_no_time(node):
    for timeout in (-1, math.nan, math.inf):
        with pytest.raises(Exception, match=r"INVALID_ARGUMENT(.|\n)*timeout"):
            node.call("Flush", pb.FlushRequest(timeout=timeout))


def test_a_second_daemon_on_a_folder_is_refused_and_the_doctor_knows_the_first(other):
    folder = other.flags["disk_path"]
    status, error = refusal(pool_size=POOL, disk_path=folder, disk_size="1MiB")
    assert status == 1 and f"{folder}: another kvd daemon is using it" in error
    report = run_kvd("doctor", "--socket", other.socket).stdout
    assert re.search(rf"^ok +disk +{folder} holds 0 B of 1\d", report, re.M)
    blocks = Blocks(2)
    put_on_disk(other, blocks)
    empty_pool(other)
    assert other.fetches(blocks, None)


def test_the_write_limit_and_the_maximum_age_reach_the_disk(tmp_path):
    disk = {"disk_path": tmp_path, "disk_size": "16MiB", "disk_write_limit": "1MiB/day"}
    with Node(pool_size=POOL, peer_listen=None, **disk) as node:
        node.put(Blocks(24))
        assert node.call("Flush", pb.FlushRequest()).unwritten_blocks >= 8
        assert 0 < node.metric("kvd_disk_blocks") <= 16
        why = run_kvd("flush", "--socket", node.socket).stderr
        assert "disk_write_limit is used up" in why and "--timeout" not in why
        assert f"16 MiB in each of: {tmp_path}; it may write 1 MiB to each a day" in node.log
        assert node.stop() == 0 and "blocks are not on disk" in node.log
        node.flags["disk_max_age"] = "0.01s"
        node.start()
        wait_until(lambda: not (node.status().disk_loading or node.status().disk_models), "expiry")
