"""kvd status, kvd clear and kvd doctor, as an operator runs them."""

import json
import os
import re

import pytest

import kvd
from tests import oracle
from tests.daemon.helpers import BLOCK_BYTES, is_served, run_kvd, small_model, store
from tests.daemons import Daemon

HOSTILE, SHOWN = "模型\x1b[2J\n[red]", "模型\\x1b[2J\\n[red]"


@pytest.fixture(scope="module")
def own():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def client(own):
    own.clear()
    with kvd.connect(own.socket, timeout=60) as connected:
        yield connected


def test_status_shows_the_pool_models_workers_and_leases(own, client):
    keys, model = store(client, "llama", 3), small_model("llama")
    store(client, HOSTILE, 1)
    worker = oracle.Worker(model, shard=kvd.Shard(tp=(1, 2)))
    with client.lease(model, keys[:2]), worker.attach(client):
        text = run_kvd("status", env={"KVD_SOCKET": own.socket}).stdout
        status = json.loads(run_kvd("status", "--json", "--socket", own.socket).stdout)

    rows = [re.split(r"  +", line) for line in text.splitlines()]
    assert ["capacity", "64 MiB", "100.0%"] in rows
    assert ["llama", "default", "3", "12 KiB"] in rows
    assert [SHOWN, "default", "1", "4 KiB"] in rows
    process = [str(os.getpid()), str(os.geteuid())]
    assert [*process, "llama", "default", "tp 1/2, layers 0-1", "KBNHD", "shared"] in rows
    assert ["llama", "1", "2"] in rows

    assert (status["pool"]["stored_bytes"], status["pool"]["reserved_bytes"]) == (
        4 * BLOCK_BYTES,
        0,
    )
    assert {entry["model"] for entry in status["models"]} == {"llama", HOSTILE}
    assert status["leases"] == [{"model": "llama", "count": 1, "blocks": 2, "tenant": ""}]


def test_clear_drops_one_model_or_all(own, client):
    for name in ("llama", "qwen", HOSTILE):
        store(client, name)
    wrong = run_kvd("clear", "lama", "--socket", own.socket)
    assert wrong.returncode == 1
    assert "did you mean llama?" in wrong.stderr
    assert run_kvd("clear", SHOWN, "--socket", own.socket).stdout == "dropped 3 blocks\n"
    assert {stored.model for stored in own.status().models} == {"llama", "qwen"}
    assert is_served(client, "qwen")
    done = run_kvd("clear", "--socket", own.socket)
    assert (done.stdout, done.stderr) == ("dropped 6 blocks\n", "cleared this node only\n")
    assert own.status().pool.stored_bytes == 0


def test_without_a_daemon_status_says_what_to_do(tmp_path):
    done = run_kvd("status", "--socket", tmp_path / "kvd.sock")
    assert done.returncode == 1
    assert re.fullmatch("kvd status: no kvd serves .* start `kvd serve`.*\n", done.stderr)
    assert "kvd.sock (No such file or directory); " in done.stderr


def levels(text):
    return {name: level for level, name in re.findall(r"^(\w+) +(\w+(?: pages)?) ", text, re.M)}


def test_doctor_finds_a_running_daemon_well(own):
    done = run_kvd("doctor", "--socket", own.socket)
    found = levels(done.stdout)
    assert done.returncode == 0, done.stdout
    assert found.keys() == {"socket", "settings", "memory", "memlock", "huge pages", "NIXL", "GPU"}
    assert found["socket"] == found["memory"] == found["NIXL"] == "ok"


def test_doctor_names_each_fault_with_its_fix_and_changes_nothing(tmp_path):
    (tmp_path / "file").touch()
    flags = [f"--socket={tmp_path}/file/kvd.sock", f"--pool-file={tmp_path}/pool"]
    done = run_kvd("doctor", *flags, "--pool-size=7TiB", env={"UCX_TLS": "none-such"})
    found = levels(done.stdout)
    assert done.returncode == 1
    assert (found["socket"], found["memory"], found["NIXL"]) == ("FAIL", "FAIL", "warn")
    assert done.stdout.count("fix: ") == sum(level != "ok" for level in found.values())
    assert os.listdir(tmp_path) == ["file"]
