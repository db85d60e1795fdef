"""Files are known by all of their contents, and by nothing else."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from kvd.connectors.common import checkpoint, digests
from kvd.connectors.common.digests import DigestCache

MIB = 1 << 20
TICK = 0.05  # longer than a file system's clock stands still


@pytest.fixture
def cache(tmp_path):
    return DigestCache(tmp_path / "cache", "ENGINE_CACHE")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "a.safetensors").write_bytes(bytes(3 * MIB))
    (folder / "config.json").write_text("{}")
    time.sleep(TICK)
    return folder


def weights(folder, cache, since=None):
    return checkpoint.weights_digest(folder, [folder / "a.safetensors"], cache, since)


def test_small_weights_keep_their_released_digest(folder, cache):
    files = [["a.safetensors", hashlib.sha256(bytes(3 * MIB)).hexdigest()]]
    assert weights(folder, cache) == hashlib.sha256(json.dumps(files).encode()).hexdigest()


def test_each_part_of_a_file_counts(tmp_path, cache, bytes_hashed):
    file, size, seen = tmp_path / "weights", 3 * MIB, set()
    places = [0, MIB - 1, MIB, MIB + 1, 2 * MIB + 2, size - 1]
    for place in places:  # with no pause, so that the ctimes may be equal
        file.write_bytes(bytes(place) + b"\1" + bytes(size - place - 1))
        seen.update(cache.digests([file]))
    assert len(seen) == len(places)


def test_a_file_is_read_once_until_it_changes(folder, tmp_path, cache, bytes_hashed):
    first, file = weights(folder, cache), folder / "a.safetensors"
    assert (weights(folder, cache), sum(bytes_hashed)) == (first, 3 * MIB)
    assert weights(shutil.copytree(folder, tmp_path / "copy"), cache) == first
    before = file.stat()
    file.write_bytes(bytes(MIB + MIB // 2) + b"\1" * 2 + bytes(MIB + MIB // 2 - 2))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    time.sleep(TICK)
    assert weights(folder, cache) != first


def test_a_cache_that_cannot_be_written_names_the_engines_setting(folder, cache, monkeypatch):
    lines = []
    monkeypatch.setattr(digests.log, "warning", lambda text, *args: lines.append(text % args))
    cache.root.touch()
    file = folder / "a.safetensors"
    assert cache.digests([file, file]) == [hashlib.sha256(file.read_bytes()).hexdigest()] * 2
    assert ["Set ENGINE_CACHE" in line for line in lines] == [True]


@pytest.mark.parametrize("file", ["a.safetensors", "config.json", "modeling.py"])
def test_a_checkpoint_that_changes_while_it_loads_is_unknown(folder, cache, file):
    began = time.time_ns()
    time.sleep(TICK)
    (folder / "README.md").touch()
    assert weights(folder, cache, began) == weights(folder, cache)
    (folder / file).write_text("new")
    with pytest.raises(checkpoint.UnknownWeights, match=f"{file} has changed"):
        weights(folder, cache, began)


def test_weights_that_cannot_be_read_are_unknown(tmp_path, cache):
    with pytest.raises(checkpoint.UnknownWeights, match="No such file"):
        weights(tmp_path, cache)


def test_side_files(folder, cache):
    for name in "modeling.py", "rope.json", "tokenizer.json", "README.md":
        (folder / name).write_text(name)
    assert checkpoint.side_file_digests(folder, cache) == {
        name: hashlib.sha256(name.encode()).hexdigest() for name in ("modeling.py", "rope.json")
    }


def test_a_side_file_that_the_engine_may_not_read_is_left_out(cache):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "notes.json").touch(0o000)
        (folder / "rope.json").touch(0o644)
        os.seteuid(user or 65534)  # root may read anything
        try:
            assert list(checkpoint.side_file_digests(folder, cache)) == ["rope.json"]
        finally:
            os.seteuid(user)


def test_a_hub_snapshot_by_branch_or_commit(tmp_path):
    (snapshot := tmp_path / "models--org--name/snapshots/abc").mkdir(parents=True)
    (tmp_path / "models--org--name/refs").mkdir()
    (tmp_path / "models--org--name/refs/main").write_text("abc\n")
    found = [checkpoint.hub_snapshot(tmp_path, "org/name", at) for at in ("main", "abc", "other")]
    assert found == [snapshot, snapshot, None]
