"""Why no hits: a real daemon's explanations, near matches and counts, as connectors get them."""

import json
import logging
import re
from collections import Counter
from contextlib import closing

import grpc
import pytest
import torch

import kvd
from kvd.client.lease import explanation_of
from kvd.connectors.common import reporter
from kvd.connectors.common.description import describe
from kvd.connectors.common.name_parts import NameParts
from kvd.protocol.wire import model_message
from kvd.v1 import kvd_pb2 as pb
from tests import oracle
from tests.daemon.helpers import kv_of, run_kvd, small_model
from tests.daemons import Daemon, wait_until

PARTS = NameParts("Llama", "a" * 64, {"rope_theta": 1e4}, "float32", {})
HOSTILE, SHOWN = "模型\x1b[2J\n", "模型\\x1b[2J\\n"


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr(reporter, "PERIOD", 0.02)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    drive = tmp_path_factory.mktemp("drive")
    with Daemon(pool_size="1MiB", disk_path=drive, disk_size="64MiB") as daemon:
        yield daemon
        assert "Traceback" not in daemon.log


@pytest.fixture
def client(own):
    own.clear()
    with kvd.connect(own.socket, timeout=60) as connected:
        yield connected


def put(client, model, blocks, salt=b"", ranks=slice(None), tp=1):
    workers = oracle.deployment(model, tp=tp, page_count=blocks)[ranks]
    kv = kv_of(blocks * model.block_tokens // 4)
    return oracle.put_all(client, workers, kv, salt)


def pulled(client, model, blocks, salt=b""):
    keys = model.keys(range(blocks * model.block_tokens), salt=salt)
    with client.pull(model, keys).result(60) as lease:
        return lease.count, *explanation_of(lease)


def flush(daemon):
    assert not daemon.call("Flush", pb.FlushRequest(timeout=50)).unwritten_blocks


def engine(title, block_tokens=4, **changes):
    parts = PARTS._replace(**changes)
    shape = {"layers": 2, "kv_heads": 2, "head_dim": 32, "dtype": torch.float32}
    model = kvd.Model(parts.name, block_tokens=block_tokens, **shape)
    return model, describe(title, parts, model)


def tell(daemon, model, description):
    parts = [pb.Part(name=name, value=value) for name, value in description.parts.items()]
    request = pb.DescribeRequest(model=model_message(model), title=description.title, parts=parts)
    matches = daemon.call("Describe", request).near_matches
    return [(m.title, {d.part: (d.own, d.stored) for d in m.differences}) for m in matches]


def test_misses_of_new_prompts_of_missing_ranks_and_of_cleared_blocks(own, client, name):
    model = small_model(name)
    assert pulled(client, model, 8) == (0, b"", 0, "")
    put(client, model, 5, tp=2, ranks=slice(1))
    assert pulled(client, model, 8) == (0, b"", 5, "incomplete")
    put(client, model, 2)
    assert pulled(client, model, 8) == (2, b"", 3, "incomplete")
    put(client, model, 5)
    assert pulled(client, model, 8) == (5, b"", 0, "")
    own.clear()
    assert pulled(client, model, 8) == (0, b"", 0, "")


def test_a_group_that_was_never_saved_is_incomplete(client, name):
    shape = {"kv_heads": 2, "head_dim": 32, "dtype": torch.float32}
    groups = {"a": kvd.Group(layers=2, **shape), "b": kvd.Group(layers=[2, 3], window=4, **shape)}
    model = kvd.Model(name, block_tokens=4, groups=groups)
    oracle.put_all(client, [oracle.Worker(model, group="a")], kv_of(3))
    assert pulled(client, model, 4) == (0, b"", 3, "incomplete")


def test_evicted_blocks_are_told_from_new_ones(name):
    model = small_model(name)
    with Daemon(pool_size="1MiB") as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        pulled(client, model, 1)
        for salt in range(12):  # three times the pool
            put(client, model, 64, b"%d" % salt)
        found = [pulled(client, model, 80, b"%d" % salt) for salt in range(12)]
        assert sum(count for count, *_ in found) <= 256
        for count, _, lost, cause in found:
            assert (count + lost, cause) == (64, "evicted" if lost else "")
        assert pulled(client, model, 80, b"new") == (0, b"", 0, "")


def test_the_disk_keeps_blocks_and_descriptions_through_a_reboot(own, client):
    model, description = engine(HOSTILE)
    tell(own, model, description)
    put(client, model, 6)
    put(client, model, 200, b"long")
    flush(own)
    on_drive = own.flags["disk_path"] / "models.json"
    wait_until(lambda: on_drive.exists() and model.name in on_drive.read_text())
    own.kill()
    (own.folder / "kvd.sock.models").write_text("[{")
    own.start()
    wait_until(lambda: (status := own.status()).described and not status.disk_loading)
    wait_until(lambda: "kvd.sock.models is ignored (it is damaged)" in own.log)

    text = run_kvd("status", "--socket", own.socket).stdout
    rows = [re.split(r"  +", line.strip()) for line in text.splitlines()]
    assert [f"{SHOWN}: no engine runs it"] in rows
    assert [SHOWN, model.name, "4", "default", "206", "824 KiB"] in rows
    for row in ["weights", "a" * 16], ["dtype", "float32"], ["block size", "4"]:
        assert row in rows
    assert ["engine format", "shared, format 1"] in rows

    client.lookup(model, [])
    assert pulled(client, model, 2) == (2, b"\1\1", 0, "")
    assert pulled(client, model, 8) == (6, b"\0\0\1\1\1\1", 0, "")
    assert pulled(client, model, 8) == (6, b"", 0, "")
    with client.lease(model, model.keys(range(600), salt=b"pending"), pending=True):
        count, _, lost, cause = pulled(client, model, 200, b"long")
    assert (count + lost, cause) == (200, "no_room")


def test_a_folder_of_the_hubs_cache_is_shown_as_its_model():
    assert engine(f"/hub/models--org--a-1B/snapshots/{'0' * 40}")[1].title == "org/a-1B"
    assert engine("/models--org--a/snapshots/mine")[1].title == "/models--org--a/snapshots/mine"


def test_near_matches_say_what_differs(own, client):
    model, description = engine("chat")
    assert tell(own, model, description) == []
    assert tell(own, *engine("chat", dtype="bfloat16")) == []  # nothing is stored yet
    put(client, model, 3)
    assert tell(own, model, description) == []
    secret = {"name": "vLLM 1", "settings": {"API_KEY": "hunter2"}}
    for changes, expected in [
        ({"dtype": "bfloat16"}, {"dtype": ("bfloat16", "float32")}),
        ({"weights": "v2"}, {"weights": ("v2", "a" * 16)}),
        ({"block_tokens": 96}, {"block size": ("96", "4")}),
        ({"config": {"rope_theta": 5.0}}, {"config.rope_theta": ("5.0", "10000.0")}),
        ({"engine": {"name": "v"}}, {"engine format": ("v, format 1", "shared, format 1")}),
    ]:
        assert tell(own, *engine("other", **changes)) == [("chat", expected)]
    assert "hunter2" not in str(tell(own, *engine("chat", engine=secret)))
    assert tell(own, *engine("other", architecture="Qwen", weights="v2")) == []
    assert tell(own, *engine("chat", architecture="Qwen", weights="v2")) != []


def test_blocks_that_no_engine_has_described_match_by_their_name(own, client):
    old, _ = engine("", weights="of an older connector")
    put(client, old, 3)
    new, description = engine("chat", weights="new")
    assert tell(own, new, description) == [("", {"name": (new.name, old.name)})]
    same = engine("chat", 8, weights="of an older connector")
    assert tell(own, *same) == [("", {"block size": ("8", "4")})]


def test_descriptions_and_labels_are_bounded(own, client):
    model, description = engine("kept", weights="kept")
    tell(own, model, description)
    put(client, model, 1)
    huge = {f"field {n}": "x" * 1000 for n in range(1000)}
    tell(own, *engine("x" * 1000, config=huge))
    others = [engine("other", weights=str(number)) for number in range(70)]
    for other in others:
        tell(own, *other)
    tokens = pb.Tokens(hit={HOSTILE: 2}, missed={HOSTILE: 3})
    request = pb.ReportRequest(model=model_message(others[0][0]), tokens=tokens)
    assert not own.call("Report", request).described
    assert [stored.title for stored in own.status().models] == ["kept"]
    assert own.metric("kvd_hit_tokens_total", tier="unknown") == 2
    assert own.metric("kvd_missed_tokens_total", cause="unknown") == 3
    with pytest.raises(grpc.RpcError, match="texts of 200 characters"):
        tell(own, model, description._replace(title="x" * 201))


def test_a_reporter_outlasts_its_daemon_and_counts_each_token_once(own, client, caplog):
    stored, description = engine("chat", weights="v7")
    tell(own, stored, description)
    file = own.folder / "kvd.sock.models"
    wait_until(lambda: file.exists() and stored.name in file.read_text())
    put(client, stored, 3)
    flush(own)
    model, description = engine("chat", weights="v7", dtype="bfloat16")
    tell(own, model, description)  # as by an earlier engine
    caplog.set_level(logging.WARNING)
    with closing(reporter.Reporter(own.socket, 0.2, model, description)) as reports:
        wait_until(lambda: reports.up and caplog.text)
        own.kill()
        wait_until(lambda: reports.up is False)
        reports.add(Counter({("missed", "daemon_away"): 100}))
        own.start()
        wait_until(lambda: reports.up and own.status().tokens.missed)
        own.pause()
        reports.add(Counter({("hit", "disk"): 200, ("handoff", ""): 50}))
        wait_until(lambda: reports.up is False)
        reports.add(Counter({("hit", "disk"): 100}))
        own.resume()
        wait_until(lambda: own.metric("kvd_hit_tokens_total") >= 300)
        wait_until(lambda: any(one.near_matches for one in own.status().described))
        with client.watch(model) as watch:
            next(iter(watch))
            client.retain(stored, stored.keys(range(8)), "chat")
            text = run_kvd("status", "--socket", own.socket).stdout
        status = json.loads(run_kvd("status", "--json", "--socket", own.socket).stdout)

    told = f"cannot use the 3 blocks of chat ({stored.name}): dtype is bfloat16 here, and float32"
    assert caplog.text.count(told) == 1
    assert told in text
    expected = {"hit": {"disk": 300}, "handoff": 50, "missed": {"daemon_away": 100}}
    assert status["tokens"] == expected
    assert own.metric("kvd_handoff_tokens_total") == 50
    rows = [re.split(r"  +", line)[:4] for line in text.splitlines()]
    assert ["hit rate: 75.0% of the tokens that engines lacked"] in rows
    assert ["missed: daemon away", "100", "25.0%", "the daemon was down or stalled"] in rows
    assert ["pool", "1 MiB", "0 B", "8 KiB"] in rows
    for line in "watchers: 1", "retentions: 1", "peer port: off", "directory: off":
        assert [line] in rows
