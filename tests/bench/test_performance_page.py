"""What `make bench` writes, from made-up figures and from the recorded ones."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvd.bench.report import Result
from scripts.bench_peers import chart, page, targets
from scripts.bench_peers.__main__ import publish
from scripts.bench_peers.errors import BenchFailed

PULL = "pull over TCP, 32 KiB pieces"
LOOKUP = "lookup of 2,048 keys"


def cells(text, name):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {name} |"))
    return [cell.strip() for cell in line.strip("|").split("|")]


def pulls(speed, name=PULL):
    return {"pulls": [Result(name, speed, "Mooncake & co", 2.0, "GB/s")]}


@pytest.mark.parametrize(
    ("speed", "ratio", "verdict"),
    [
        (4.0, "2.00x", ""),
        (3.0, "1.50x", ""),
        (2.998, "1.4990x", ", **missed**"),
        (1.0, "0.50x", ", **missed**"),
    ],
)
def test_a_speed_must_reach_its_target(speed, ratio, verdict):
    text = page.section(pulls(speed), "")
    assert cells(text, PULL)[2:] == ["Mooncake & co: 2 GB/s", ratio, f"≥1.5x{verdict}"]
    assert ("**Missed: 1.**" in text) == bool(verdict)
    assert ("kvd is slower" in text) == (speed < 2)


@pytest.mark.parametrize(("took", "verdict"), [(400, ""), (420, ", **missed**")])
def test_a_time_must_stay_under_its_target(took, verdict):
    text = page.section({"latency": [Result(LOOKUP, took, "an empty call", 200, "us")]}, "")
    assert cells(text, LOOKUP)[1] == f"{took:,} us"
    assert cells(text, LOOKUP)[-1] == f"≤2x{verdict}"


@pytest.mark.parametrize(("took", "slower"), [(190, False), (210, True)])
def test_the_headline_names_a_loss_that_has_no_target(took, slower):
    name, peer = "scheduler's lookup", "OffloadingConnector"
    text = page.section({"offloading": [Result(name, took, peer, 200, "ms")]}, "")
    assert cells(text, name)[-1] == "none"
    assert (f'**kvd is slower in "{name}" than {peer}.**' in text) == slower


def test_the_page_shows_the_recorded_figures(tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    written = Path(shutil.copy(docs / "performance.md", tmp_path))
    publish(json.loads((docs / "performance.json").read_text()), written)
    for name in "performance.md", "performance.svg":
        assert (docs / name).read_text() == (tmp_path / name).read_text()


def test_a_renamed_result_is_kept_and_its_target_is_not_counted_as_met():
    text = page.section(pulls(4.0, "renamed"), "")
    assert "targets met: 0 of" in text
    assert cells(text, PULL)[-1] == "≥1.5x, **not measured**"
    assert cells(text, "renamed") == ["renamed", "4 GB/s", "Mooncake & co: 2 GB/s", "2.00x"]


def test_only_the_text_between_the_markers_changes(tmp_path):
    file = tmp_path / "performance.md"
    file.write_text("above\n<!-- bench -->\nold\n<!-- /bench -->\nbelow\n")
    assert page.with_section(file, "new") == "above\n<!-- bench -->\nnew\n<!-- /bench -->\nbelow\n"


@pytest.mark.parametrize("text", ["", "<!-- bench -->", "<!-- /bench --><!-- bench -->"])
def test_a_page_without_its_markers_is_refused(tmp_path, text):
    file = tmp_path / "performance.md"
    file.write_text(text)
    with pytest.raises(BenchFailed, match="add <!-- bench -->"):
        page.with_section(file, "new")


def test_the_chart_draws_a_miss_short_of_its_mark():
    root = ElementTree.fromstring(chart.svg(targets.rows(pulls(1.5))))
    _, bar, mark = root.findall("{*}rect")
    to_mark = float(mark.get("x")) + float(mark.get("width")) / 2 - float(bar.get("x"))
    assert float(bar.get("width")) / to_mark == pytest.approx(0.75 / 1.5)
    assert {"Mooncake & co", "0.75x, missed"} <= {text.text for text in root.findall("{*}text")}


def test_an_unknown_part_is_refused_before_anything_is_written(tmp_path):
    command = [sys.executable, "-m", "scripts.bench_peers", "pulse", f"--output={tmp_path}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 2
    assert "there is no part 'pulse'; choose from" in done.stderr
    assert not list(tmp_path.iterdir())
