"""Runs a program of peers/ in another environment, and in namespaces of its own."""

import json
import os
import select
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from scripts.bench_peers.errors import BenchFailed

_PATIENCE = 300
_ENVIRONMENT = {
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    # Huge pages, and freed memory is kept: LMCache would otherwise fault in a buffer per chunk.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{knob}" for knob in ("hugetlb=1", "mmap_max=0", f"trim_threshold={1 << 30}")
    ),
}
# Mooncake listens on every interface, whatever address it is given, so it gets only a loopback.
# The other namespaces take a peer's servers and shared memory away when it ends.
_ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--mount", "--mount-proc", "--pid", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"),
]


@contextmanager
def peer_process(
    program: str, env: Mapping[str, str], venv: str = ".venv-peers", /, **options: object
) -> Iterator[Callable[[str], Any]]:
    """Gives a function that runs one of the program's commands and returns its answer."""
    if subprocess.run([*_ISOLATED, "true"]).returncode:
        raise BenchFailed(
            "the peers need namespaces of their own; install iproute2, and run this as root "
            "or allow user namespaces"
        )
    module = f"scripts.bench_peers.peers.{program}"
    command = [f"{venv}/bin/python", "-m", module, json.dumps(options)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [*_ISOLATED, *command],
            env={**os.environ, **_ENVIRONMENT, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
        ) as process,
    ):
        questions, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)

        def answer() -> Any:
            ready, _, _ = select.select([answers], [], [], _PATIENCE)
            if ready and (line := answers.readline()):
                return json.loads(line)
            log.seek(0)
            raise BenchFailed(f"{program} {'ended' if ready else 'hangs'}:\n{log.read()[-4000:]}")

        def ask(name: str) -> Any:
            with suppress(BrokenPipeError):  # the answer says why
                questions.write(f"{name}\n".encode())
            return answer()

        try:
            answer()
            yield ask
        finally:
            process.kill()
