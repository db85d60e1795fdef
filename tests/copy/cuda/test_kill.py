"""A worker that is killed in mid-copy. tests/gpu runs this on a real GPU too."""

import itertools

from tests.copy.cuda.process import PATHS, right_blocks, worker_process
from tests.copy.cuda.workers import filled, works
from tests.daemons import wait_until


def test_it_leaves_no_wrong_block_and_no_memory_behind(gpu, cuda_daemon, cuda_client, name):
    gpu.use("cuda-vmm")
    blocks, slack = (512, 16 << 20) if gpu.is_real else (16, 0)
    survivor, *rest = filled(name)
    cache = survivor.attach(cuda_client)
    assert works(cache, survivor, *rest)
    cuda_daemon.wait_pinned()
    held = gpu.held(cuda_daemon)
    with worker_process(gpu, cuda_daemon, name, blocks) as (process, got):
        assert [got[path][0] for path in PATHS] == list(PATHS)
        assert gpu.held(cuda_daemon) > held + slack
        assert all(right_blocks(cuda_client, name + path, blocks) == blocks for path in PATHS)
        if not gpu.is_real:
            cuda_daemon.steer("hold")
        try:
            process.stdin.write(b"\n")
            process.stdin.flush()
            wait_until(lambda: cuda_daemon.status().pool.reserved_bytes, "a put to be under way")
            process.kill()
            wait_until(lambda: len(cuda_daemon.status().workers) == 1, "the daemon to notice")
        finally:
            if not gpu.is_real:
                cuda_daemon.let_go("hold")
    wait_until(lambda: gpu.held(cuda_daemon) <= held + slack, "the memory to be free")
    assert cuda_daemon.status().pool.reserved_bytes == 0
    for path, turn in itertools.product(PATHS, range(1, 8)):
        # A real GPU cannot be held, so some puts may have ended.
        assert right_blocks(cuda_client, name + path, blocks, turn) == 0 or gpu.is_real
    assert works(cache, survivor, *rest)
