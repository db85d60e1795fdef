"""Builds the stand-in for libcuda, and runs daemons on it."""

import shutil
import subprocess

import pytest

from kvd.bench.stand_in import SOURCE, header_folders
from tests.daemons import Daemon, wait_until

# The batched copies that a driver of each version lacks.
_LACKS = {
    "13.0": [],
    "12.8": ["cuMemcpyBatchAsync_v2"],
    "12.4": ["cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2"],
}


def compile_cc(*arguments):
    if not shutil.which("g++") or not header_folders():
        pytest.skip("this needs g++ and Triton")
    done = subprocess.run(["g++", "-std=c++17", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def build(folder):
    """Makes VERSION/libcuda.so.1 in the folder, for each version."""
    compiled = folder / "stand_in.o"
    compile_cc(*(f"-I{f}" for f in header_folders()), "-fPIC", "-c", SOURCE, "-o", compiled)
    for version, lacks in _LACKS.items():
        (folder / version).mkdir()
        script = folder / version / "exports"
        script.write_text(f"{{ local: {'; '.join([*lacks, 'unused'])}; }};")
        library = folder / version / "libcuda.so.1"
        compile_cc("-shared", compiled, f"-Wl,--version-script={script}", "-pthread", "-o", library)


class GpuDaemon(Daemon):
    def wait_pinned(self):
        wait_until(lambda: "pinned the pool" in self.log, "the pool's pinning")

    def moved(self):
        """Bytes by route, for the routes that have moved any."""
        routes = ("dma", "dma-bounce", "kernel", "kernel-bounce")
        moved = {route: self.metric("kvd_cuda_bytes_total", route=route) for route in routes}
        return {route: size for route, size in moved.items() if size}


class StandInDaemon(GpuDaemon):
    def __init__(self, libraries, version="13.0", steer=(), env=(), **flags):
        super().__init__(start=False, **flags)
        self.controls = self.folder / "stand-in"
        self.controls.mkdir()
        self.env = {
            "LD_LIBRARY_PATH": str(libraries / version),
            "STAND_IN": str(self.controls),
            "XDG_CACHE_HOME": str(libraries / "cache"),  # one compile serves them all
            **dict(env),
        }
        self.steer("log", *steer)
        try:
            self.start()
        except BaseException:
            self.close()
            raise

    def steer(self, *names):
        for name in names:
            (self.controls / name).touch()

    def let_go(self, name):
        (self.controls / name).unlink()

    def count(self, event):
        return (self.controls / "log").read_text().split().count(event)
