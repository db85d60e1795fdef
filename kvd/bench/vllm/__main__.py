"""Measures the connector through HTTP, with real `vllm serve` processes on this machine's CPU."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from kvd.bench.vllm import handoff, reuse, start
from kvd.bench.vllm.servers import CPU_ENVIRONMENT
from kvd.bench.vllm.setup import Setup

BENCHMARKS = {
    "hit": reuse.hit,
    "miss": reuse.miss,
    "handoff": handoff.handoff,
    "start": start.start,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kvd.bench.vllm", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2000, help="in each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {unknown.pop()!r}; choose from {list(BENCHMARKS)}")
    if args.tokens <= 128 or args.rounds < 1:
        parser.error("give more than 128 --tokens, which is one block, and at least one round")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # vLLM starts twice as fast with its bytecode
    os.environ.update(CPU_ENVIRONMENT | dict(os.environ))
    results = []
    with tempfile.TemporaryDirectory(prefix="kvd-") as logs:
        setup = Setup(args.model, args.tokens, args.rounds, Path(logs))
        for name in args.names or BENCHMARKS:
            for result in BENCHMARKS[name](setup):
                results.append(result)
                print(result.line(), file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps([result._asdict() | {"ratio": result.ratio} for result in results]))


if __name__ == "__main__":
    main()
