"""Measure kvd on this machine, with daemons of the benchmark's own."""

import argparse
import importlib
import json
import re
import sys
from collections.abc import Sequence

from kvd.errors import InvalidRequest

_USUAL = ("copies", "latency", "pull")
_ALL = (
    *_USUAL,
    "node",
    "scale",
    "start",
    "restart",
    "directory",
    "routes",
    "dispatch",
    "gpu",
    "watch",
    "disk",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"{', '.join(_ALL)} (default: the first three); or by itself, eviction or fleet",
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--trace",
        metavar="FILE",
        help='replay a trace with one request a line, such as {"hash_ids": [0, 1, 2]}, '
        "and print hit rates by pool size; "
        "with the part `fleet`, over four daemons, by routing",
    )
    parser.add_argument(
        "--pool-blocks",
        metavar="N,N",
        type=_sizes,
        help="the pool sizes for --trace and `eviction`, in blocks, as in 2048,4096",
    )
    parser.add_argument(
        "--seed", metavar="N", type=int, help="for `eviction`, other workloads (default: 0)"
    )
    parser.add_argument(
        "--plain-puts",
        action="store_true",
        help="for --trace and `eviction`, store each prompt whole; "
        "else the pool may decline a tail, as of a connector's save",
    )
    parser.add_argument(
        "--disk-blocks", metavar="N", type=int, help="for --trace, add a disk of so many blocks"
    )
    parser.add_argument(
        "--disk-path",
        metavar="FOLDER",
        default="/var/tmp",
        help="a folder on the drive for `disk` and --disk-blocks (default: /var/tmp)",
    )


def run(arguments: argparse.Namespace) -> int:
    if "eviction" in arguments.parts:
        _replay_workloads(arguments)
        return 0
    if arguments.seed is not None:
        raise InvalidRequest("--seed chooses the workloads of `eviction`; give that part too")
    is_replay = arguments.trace and not arguments.parts and arguments.disk_blocks is None
    if arguments.plain_puts and not is_replay:
        raise InvalidRequest(
            "--plain-puts is for `eviction` or --trace; give no other part or disk"
        )
    if arguments.trace is None and arguments.pool_blocks:
        raise InvalidRequest("--pool-blocks sizes the pools of a replay; give --trace too")
    if arguments.disk_blocks is not None:
        _replay_with_disk(arguments)
    elif "fleet" in arguments.parts:
        _replay_over_fleet(arguments)
    elif arguments.trace is None:
        _measure(arguments.parts or _USUAL, arguments.json, arguments.disk_path)
    elif arguments.parts:
        raise InvalidRequest("a replay runs by itself; give --trace or parts, not both")
    else:
        from kvd.bench import trace

        rows = trace.run(arguments.trace, arguments.pool_blocks or (), arguments.plain_puts)
        as_json = json.dumps([row._asdict() for row in rows], indent=2)
        print(as_json if arguments.json else trace.table(rows))
    return 0


def _replay_workloads(arguments: argparse.Namespace) -> None:
    if arguments.parts != ["eviction"] or (arguments.trace, arguments.disk_blocks) != (None, None):
        raise InvalidRequest("the part `eviction` runs by itself; give no other, trace or disk")
    from kvd.bench import eviction

    pools, seed = arguments.pool_blocks or (), arguments.seed or 0
    results = eviction.run(pools, seed=seed, plain_puts=arguments.plain_puts)
    rows = [{"workload": name, **row._asdict()} for name in results for row in results[name]]
    print(json.dumps(rows, indent=2) if arguments.json else eviction.table(results))


def _replay_with_disk(arguments: argparse.Namespace) -> None:
    if arguments.trace is None or arguments.parts:
        raise InvalidRequest("--disk-blocks sizes the disk of a replay; give --trace, and no part")
    from kvd.bench import trace

    pools, disk = arguments.pool_blocks or (), arguments.disk_blocks
    rows = trace.run_with_disk(arguments.trace, pools, disk, arguments.disk_path)
    as_json = json.dumps([row._asdict() for row in rows], indent=2)
    print(as_json if arguments.json else trace.disk_table(rows))


def _replay_over_fleet(arguments: argparse.Namespace) -> None:
    if arguments.parts != ["fleet"]:
        raise InvalidRequest("the part `fleet` runs by itself; give no other")
    if arguments.trace is None:
        raise InvalidRequest("the part `fleet` replays a trace; give --trace too")
    from kvd.bench import fleet

    rows = fleet.run(arguments.trace, arguments.pool_blocks or ())
    as_json = json.dumps([row._asdict() for row in rows], indent=2)
    print(as_json if arguments.json else fleet.table(rows))


def _measure(parts: Sequence[str], as_json: bool, disk_path: str) -> None:
    if unknown := set(parts) - set(_ALL):
        known = ", ".join((*_ALL, "eviction", "fleet"))
        raise InvalidRequest(f"there is no part {min(unknown)!r}; choose from {known}")
    results = []
    try:
        for part in parts:
            print(f"measuring {part} ...", file=sys.stderr)
            measure = importlib.import_module(f"kvd.bench.{part}").run
            for result in measure(disk_path) if part == "disk" else measure():
                results.append({"part": part, **result.fields()})
                if not as_json:
                    print(result.line(), flush=True)
    finally:  # a failure loses nothing that was measured
        if as_json and results:
            print(json.dumps(results, indent=2))


def _sizes(text: str) -> list[int]:
    try:
        sizes = [int(size) for size in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("give numbers of blocks, as in 2048,4096") from None
    cure = "commas part the sizes, so write each without one, as in 2048,16384"
    if re.search(r",0\d\d(?!\d)", text):
        raise argparse.ArgumentTypeError(f"{text} has a comma inside a number; {cure}")
    if re.search(r"(?<!\d)\d\d?,\d{3}(?!\d)", text):  # 16,384 may be meant either way
        print(f"taking {text} as {len(sizes)} pools; {cure}", file=sys.stderr)
    return sizes
