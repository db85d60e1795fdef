"""Measure kvd on this machine, with daemons of the benchmark's own."""

import argparse
import importlib
import json
import sys

from kvd.errors import InvalidRequest

_USUAL = ("copies", "latency", "pull")
_ALL = (*_USUAL, "scale", "directory", "gpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(_ALL)} (default: the first three)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    if unknown := set(arguments.parts) - set(_ALL):
        raise InvalidRequest(f"there is no part {min(unknown)!r}; choose from {', '.join(_ALL)}")
    results = []
    for part in arguments.parts or _USUAL:
        print(f"measuring {part} ...", file=sys.stderr)
        found = importlib.import_module(f"kvd.bench.{part}").run()
        results += [{"part": part, **one._asdict(), "ratio": one.ratio} for one in found]
        if not arguments.json:
            print(*(result.line() for result in found), sep="\n", flush=True)
    if arguments.json:
        print(json.dumps(results, indent=2))
    return 0
