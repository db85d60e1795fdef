"""The command line that each engine's benchmarks have."""

import argparse
import json
import sys
from collections.abc import Collection, Iterable

from kvd.bench.report import Result


def parse_arguments(
    engine: str, description: str | None, names: Collection[str]
) -> argparse.Namespace:
    """Read and check the arguments of `python -m kvd.bench.ENGINE`."""
    parser = argparse.ArgumentParser(prog=f"python -m kvd.bench.{engine}", description=description)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000, help="in each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {list(names)}")
    if args.tokens <= 128 or args.rounds < 1:
        parser.error("give more than 128 --tokens, which is one block, and at least one round")
    return args


def print_results(results: Iterable[Result], as_json: bool) -> None:
    """Print each as it comes. With `as_json` those lines go to stderr, and JSON follows."""
    rows = []
    for result in results:
        rows.append(result.fields())
        print(result.line(), file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(rows))
