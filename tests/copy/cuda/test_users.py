"""A worker of another user than the daemon's. tests/gpu runs this on a real GPU too."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.copy.cuda.process import PATHS, right_blocks, worker_process
from tests.deploy.test_containers import USER, as_user


def test_descriptors_serve_a_second_user_and_a_mismatch_is_named(
    gpu, cuda_daemon, cuda_client, name
):
    prefix = as_user(os.getegid())
    if not shutil.which("setpriv") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("changing user needs setpriv, and root")
    with worker_process(gpu, cuda_daemon, name, 4, prefix) as (_, got):
        assert {worker.uid for worker in cuda_daemon.status().workers} == {USER}
        assert got["cuda-vmm"][0] == "cuda-vmm"
        assert [right_blocks(cuda_client, name + path, 4) for path in PATHS] == [4, 4]
        path, reason = got["cuda-ipc"]
        if gpu.is_real and path == "cuda-ipc":
            pytest.skip("descriptors serve; so does legacy IPC, which docs/cuda.md doubts")
        assert path == "staged" and f"user {USER} and the daemon user {os.geteuid()}" in reason

        command = [sys.executable, "-m", "kvd", "doctor", "--socket", cuda_daemon.socket]
        env = os.environ | cuda_daemon.env
        said = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    (line,) = (line for line in said.splitlines() if line.startswith("warn  users"))
    assert f"user {USER}" in line and f"user {os.geteuid()}" in line and "cuda_vmm" in said
