"""`kvd bench watch` and `kvd bench fleet`, at a size that shows only that they count right."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from kvd import cli
from kvd.bench import fleet, watch


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs the command, and returns its JSON or its error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvd", "bench", "--json", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or json.loads(capsys.readouterr().out)

    return run


def test_puts_are_timed_without_a_watcher_and_with_one(bench, monkeypatch):
    small = {"_POOL": 1 << 20, "_ROUNDS": 3, "_TURN_SECONDS": 0, "_CASES": [(4096, 8)]}
    for name, value in small.items():
        monkeypatch.setattr(watch, name, value)
    rows = bench("watch")
    assert [row["name"] for row in rows] == [
        "put of 8 x 4 KiB, not watched",
        "put of 8 x 4 KiB, watched",
    ]
    assert all(row["ratio"] > 0 for row in rows)


def test_events_keep_each_conversation_on_its_node(bench, monkeypatch, tmp_path):
    """Three conversations take 16 turns of one more block. In turn, a node sees every fourth."""
    tools = Path(__file__).parents[2] / ".venv-tools/bin"
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{tools}")
    if not (shutil.which("valkey-server") or shutil.which("redis-server")):
        pytest.skip("neither Valkey nor Redis is installed")
    requests = [[f"{one}-{i}" for i in range(turn)] for turn in range(1, 17) for one in "abc"]
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps({"hash_ids": one}) + "\n" for one in requests))
    rows = bench("fleet", "--trace", path, "--pool-blocks", 64)
    in_turn, routed = (fleet.Row(**row) for row in rows)
    total, reused, seen = (3 * sum(range(turns + 1)) for turns in (16, 15, 12))
    assert routed == (64, "by events", reused / total, reused / total, 0, 0, 1 / 3)
    assert (in_turn.local_hits, in_turn.busiest) == (seen / total, 1 / 4)
    # How much is pulled depends on how soon the directory's hints come.
    assert in_turn.pulled_bytes == round(in_turn.hits * total - seen) * 4096
    assert fleet.table([routed]).split()[-5:] == ["0.882", "0.882", "0.000", "0", "0.333"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fleet"], "give --trace too"),
        (["fleet", "watch"], "runs by itself"),
        (["fleet", "--trace", "unread", "--pool-blocks", "1"], "size in blocks is 1"),
    ],
)
def test_a_wrong_fleet_command_is_explained(bench, arguments, message):
    assert message in bench(*arguments)
