"""Device memory across the deaths of workers."""

import os
import subprocess
import sys

import pytest
import torch

from tests.copy.cuda.test_kill import *  # noqa: F403
from tests.daemons import wait_until

WORKER = """
import sys, torch, kvd
model = kvd.Model("held", block_tokens=16, layers=1, kv_heads=8, head_dim=128, dtype=torch.half)
tensor = torch.ones((2, 32768, 16, 8, 128), dtype=torch.half, device="cuda")  # 2 GiB
cache = kvd.connect(sys.argv[1], timeout=60).attach(model, [tensor], layout="KBNHD")
cache.put([b"key"], [7]).result()
print(cache.path, flush=True)
input()
cache.close()
del tensor
torch.cuda.empty_cache()
input()
"""


def start_worker(daemon, **env):
    command, pipe = [sys.executable, "-c", WORKER, daemon.socket], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | env, stdin=pipe, stdout=pipe, text=True)


@pytest.mark.parametrize("killed", [True, False])
def test_a_worker_that_dies_or_detaches_gets_its_memory_back(cuda_daemon, killed):
    with start_worker(cuda_daemon) as worker:
        try:
            assert worker.stdout.readline() == "cuda-ipc\n"
            free, _ = torch.cuda.mem_get_info()
            if killed:
                worker.kill()
            else:
                print(file=worker.stdin, flush=True)
            wait_until(lambda: torch.cuda.mem_get_info()[0] - free > 1900 << 20, "memory", 10)
        finally:
            worker.kill()


def test_expandable_segments_are_staged(cuda_daemon):
    with start_worker(cuda_daemon, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as worker:
        try:
            assert worker.stdout.readline() == "staged\n"
            assert cuda_daemon.metric("kvd_cuda_fallback_workers") == 1
        finally:
            worker.kill()
