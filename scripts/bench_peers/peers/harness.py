"""A peer's end of the benchmark: it answers each line on stdin with a line of JSON."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

THREADS = min(len(os.sched_getaffinity(0)), 8)


def serve(start: Callable[..., Mapping[str, Callable[[], object]]]) -> None:
    """Calls `start` with the keywords in argv, then whichever of its commands is asked for."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers log to stdout
    commands = start(**json.loads(sys.argv[1]))
    print("null", file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(commands[line.strip()]()), file=answers, flush=True)
    os._exit(0)  # the servers end with the namespace


def start_server(command: Sequence[object], port: int) -> None:
    """Any port is free, since the network namespace is this program's own."""
    server = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL)
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)
    raise RuntimeError(f"{command[0]} ended with status {server.returncode}")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
