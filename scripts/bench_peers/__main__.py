"""Measures kvd beside its peers, and writes the performance page's table and chart."""

import argparse
import importlib
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import kvd
from kvd.bench import trace
from kvd.bench.report import Result
from kvd.bench.trace_baselines import Trace
from kvd.bench.workloads import generate
from scripts.bench_peers import chart, offloading, page, setting, targets
from scripts.bench_peers.errors import BenchFailed

_PARTS = (
    "copies",
    "node",
    "stores",
    "pulls",
    "handoff",
    "latency",
    "scale",
    "offloading",
    "agents",
)
_PEERS, _VLLM = "scripts/bench_peers/install.sh", "scripts/build-vllm.sh"
_INSTALLERS = {
    "stores": [_PEERS],
    "pulls": [_PEERS],
    "handoff": [_VLLM],
    "offloading": [_VLLM],
    "agents": [_PEERS, _VLLM, "scripts/bench_peers/install-engine.sh"],
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench-peers.sh", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"{', '.join(_PARTS)} (default: all). The others keep their last figures",
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("docs"),
        metavar="FOLDER",
        help="of performance.md, performance.svg and performance.json (default: docs)",
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="for offloading and agents (default: made up)"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(_PARTS)}")
    markdown, record = arguments.output / "performance.md", arguments.output / "performance.json"
    page.with_section(markdown, "")  # fails now rather than after the run
    own = {arguments.trace.name: trace.read(arguments.trace)} if arguments.trace else {}
    arguments.output.mkdir(parents=True, exist_ok=True)
    measured = json.loads(record.read_text()) if record.exists() else {}
    failed = []
    for part in arguments.parts or _PARTS:
        print(f"measuring {part} ...", flush=True)
        try:
            measured[part] = _measure(part, own)
        except (BenchFailed, kvd.Error, subprocess.CalledProcessError) as error:
            print(f"{part} failed: {error}", file=sys.stderr)
            failed.append(part)
            continue
        measured = {name: measured[name] for name in _PARTS if name in measured}
        record.write_text(json.dumps(measured, indent=1) + "\n")
        publish(measured, markdown)
    if failed:
        raise BenchFailed(f"no new figures for {', '.join(failed)}; see above")
    print(f"the table is in {markdown}")
    return 0


def _traces(own: dict[str, Trace]) -> dict[str, Trace]:
    made_up = {f"made-up {n}": generate(n, offloading.POOL, 4000) for n in ("mix", "chats")}
    return made_up | own


def _measure(part: str, own: dict[str, Trace]) -> dict[str, Any]:
    started = time.monotonic()
    for script in _INSTALLERS.get(part, ()):
        subprocess.run([script], check=True)
    if part in ("stores", "pulls"):
        results = importlib.import_module(f"scripts.bench_peers.{part}").run()
    elif part == "offloading":
        results = offloading.run(_traces(own))
    elif part == "agents":
        results = importlib.import_module(f"scripts.bench_peers.{part}").run(
            *_traces(own).popitem()
        )
    elif part == "handoff":
        results = _results_of(".venv-vllm/bin/python", "-m", "kvd.bench.vllm", part)
    else:
        results = _results_of(sys.executable, "-m", "kvd", "bench", part)
    print(*(result.line() for result in results), sep="\n")
    print(f"{part} took {time.monotonic() - started:.0f} s", flush=True)
    return {
        "machine": setting.machine(),
        "versions": setting.versions(),
        "results": [result._asdict() for result in results],
    }


def _results_of(*command: str) -> list[Result]:
    output = subprocess.run([*command, "--json"], check=True, stdout=subprocess.PIPE).stdout
    return [Result(*(found[field] for field in Result._fields)) for found in json.loads(output)]


def publish(measured: dict[str, Any], markdown: Path) -> None:
    """Writes the page's section and its chart."""
    results = {
        part: [Result(**fields) for fields in found["results"]] for part, found in measured.items()
    }
    machines = dict.fromkeys(found["machine"] for found in measured.values())
    versions = sorted({version for found in measured.values() for version in found["versions"]})
    text = f"From `make bench`, on {'; and on '.join(machines)}. Versions: {', '.join(versions)}."
    markdown.write_text(page.with_section(markdown, page.section(results, text)))
    markdown.with_suffix(".svg").write_text(chart.svg(targets.rows(results)))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchFailed, kvd.Error) as error:
        sys.exit(f"bench-peers: {error}")
