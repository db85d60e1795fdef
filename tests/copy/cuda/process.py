"""A worker in a process of its own, with a cache on each IPC path.

It stores them, says how in a line of JSON, and then puts them under new keys until it is killed.
"""

import itertools
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import kvd
from tests import oracle
from tests.copy.cuda.gpus import RealGpu, StandInGpu
from tests.copy.cuda.late_torch import LateTorch
from tests.copy.cuda.workers import filled, llama, llama_kv

PATHS = ("cuda-vmm", "cuda-ipc")


@contextmanager
def worker_process(gpu, daemon, name, blocks, prefix=()):
    """Gives the process, and for each path that it asked for the one it got and the reason."""
    command = [*prefix, sys.executable, "-m", __name__, daemon.socket, name, str(blocks)]
    root, pipe = Path(__file__).parents[3], subprocess.PIPE
    with subprocess.Popen([*command, gpu.library], cwd=root, stdin=pipe, stdout=pipe) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.kill()


def salt_of(turn):
    return b"%d" % turn


def right_blocks(client, name, blocks, turn=0):
    """How many blocks of a turn are stored. A reader on the CPU checks their bytes."""
    model = llama(name)
    count = client.lookup(model, model.keys(range(16 * blocks), salt=salt_of(turn)))
    readers = oracle.deployment(model, memory="cpu", page_count=blocks)
    kv = llama_kv(blocks)[:, :, : 16 * count]
    assert not count or oracle.all_read(client, readers, kv, salt_of(turn))
    return count


def main(socket, name, blocks, library):
    patch, client, caches = pytest.MonkeyPatch(), kvd.connect(socket, timeout=60), {}
    gpu = StandInGpu(patch, LateTorch(patch, library)) if library else RealGpu(patch)
    for path in PATHS:
        gpu.use(path)
        worker, _, pages, kv = filled(name + path, blocks)
        caches[path] = cache = worker.attach(client)
        keys = worker.model.keys(range(16 * blocks), salt=salt_of(0))
        cache.put(keys, pages).result(60)
        worker.blank()
        cache.get(keys, pages).result(60)
        assert worker.holds(kv, pages)
    print(json.dumps({p: (c.path, c.path_reason) for p, c in caches.items()}), flush=True)
    input()
    for turn in itertools.count(1):
        puts = [
            cache.put(llama(name + path).keys(range(16 * blocks), salt=salt_of(turn)), pages)
            for path, cache in caches.items()
        ]
        for put in puts:
            put.result(60)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4])
