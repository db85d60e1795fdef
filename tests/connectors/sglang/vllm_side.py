"""Starts vLLM engines for these tests. vLLM has an environment of its own, which runs this file."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from kvd.bench.vllm.servers import CPU_ENVIRONMENT

PYTHON = Path(__file__).parents[3] / ".venv-vllm/bin/python"


class Vllm:
    """Has one engine at a time."""

    def __init__(self, folder):
        ours, theirs = socket.socketpair()
        command = [PYTHON, "-m", __spec__.name, str(theirs.fileno()), folder]
        env = os.environ | CPU_ENVIRONMENT
        with theirs:
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=env)
        self._pipe = Connection(ours.detach())

    def start(self, model, socket, settings=(), **args):
        self._pipe.send(("start", (str(model), socket, dict(settings), args)))

    def run(self, tokens, **fields):
        """The tokens that it gives, and how many of the prompt's it loaded."""
        self._pipe.send(("run", (tokens, fields)))
        return self._pipe.recv()

    def close(self):
        self._pipe.close()
        self._process.wait()


def main():
    from tests.connectors.vllm.engines import Engine, kvd_config

    pipe = Connection(int(sys.argv[1]))
    with contextlib.ExitStack() as running, contextlib.suppress(EOFError):
        for number in itertools.count():
            verb, given = pipe.recv()
            if verb == "start":
                running.close()
                model, daemon, settings, args = given
                connector, log = kvd_config(daemon, **settings), Path(sys.argv[2], str(number))
                engine = running.enter_context(Engine(model, connector, log, **args))
            else:
                pipe.send(engine.run(given[0], **given[1])[:2])


if __name__ == "__main__":
    main()
