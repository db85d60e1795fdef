"""A stand-in for an engine, in a process of its own, that stays attached while daemons come and go.

It reads a command a line and answers each with a line.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

TOKENS = 64


class Engine:
    """`prefix` wraps the command: another user, or other namespaces."""

    def __init__(self, socket, prefix=()):
        self._process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "tests.deploy.engine", socket],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()


class _Commands:
    def __init__(self, socket):
        self.model = kvd.Model(
            "deploy", block_tokens=16, layers=2, kv_heads=4, head_dim=32, dtype=torch.float32
        )
        self.client = kvd.connect(socket, timeout=120)
        self.writer = oracle.Worker(self.model)
        self.readers = [
            oracle.Worker(self.model, "KBHND", kvd.Shard(tp=(rank, 2)), memory=memory)
            for rank, memory in enumerate(["shared", "cpu"])
        ]
        for worker in (self.writer, *self.readers):
            worker.attach(self.client)

    def whoami(self):
        return f"uid {os.getuid()} pid {os.getpid()} {os.readlink('/proc/self/ns/ipc')}"

    def paths(self):
        return " ".join(worker.cache.path for worker in self.readers)

    def put(self, seed):
        kv, keys = self._prompt(seed)
        pages = self.writer.pick_pages(TOKENS)
        self.writer.fill(kv, pages)
        self.writer.cache.put(keys, pages).result()
        return "stored"

    def get(self, seed):
        kv, keys = self._prompt(seed)
        for reader in self.readers:
            pages = reader.pick_pages(TOKENS, 1)
            reader.blank()
            reader.cache.get(keys, pages).result()
            if not reader.holds(kv, pages):
                return "wrong bytes"
        return "right bytes"

    def send(self, seed, other_socket):
        """The daemon at `other_socket` pulls the blocks from this one, and serves them."""
        kv, keys = self._prompt(seed)
        with kvd.connect(other_socket, timeout=120) as other:
            lease = self.client.lease(self.model, keys, ttl=300)
            other.pull(self.model, keys, lease.ticket).result()
            right = oracle.all_read(other, oracle.deployment(self.model), kv, seed.encode())
        return "right bytes" if right else "wrong bytes"

    def _prompt(self, seed):
        kv = oracle.whole_kv(2, TOKENS, 4, 32, seed=int(seed))
        return kv, self.model.keys(list(range(TOKENS)), salt=seed.encode())


def _answer(command, arguments):
    """A daemon that has just returned may take a moment to be found."""
    deadline = time.monotonic() + 60
    while True:
        try:
            return command(*arguments)
        except kvd.Error as error:
            if not isinstance(error, kvd.Unavailable) or time.monotonic() > deadline:
                print(error, file=sys.stderr)
                return type(error).__name__
            time.sleep(0.1)


if __name__ == "__main__":
    # Only the child needs these, and torch takes an emulated guest a minute to load.
    import torch

    import kvd
    from tests import oracle

    commands = _Commands(sys.argv[1])
    for line in sys.stdin:
        name, *arguments = line.split()
        print(_answer(getattr(commands, name), arguments), flush=True)
