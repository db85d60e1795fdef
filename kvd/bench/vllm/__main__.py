"""Measures the connector through HTTP, with real `vllm serve` processes on this machine's CPU."""

import os
import tempfile
from pathlib import Path

from kvd.bench.engine_arguments import parse_arguments, print_results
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
    args = parse_arguments("vllm", __doc__, BENCHMARKS)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # vLLM starts twice as fast with its bytecode
    os.environ.update(CPU_ENVIRONMENT | dict(os.environ))
    with tempfile.TemporaryDirectory(prefix="kvd-") as logs:
        setup = Setup(args.model, args.tokens, args.rounds, Path(logs))
        results = (one for name in args.names or BENCHMARKS for one in BENCHMARKS[name](setup))
        print_results(results, args.json)


if __name__ == "__main__":
    main()
