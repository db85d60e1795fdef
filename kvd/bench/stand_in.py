"""Builds the stand-in for libcuda that is in `stand_in.cc`. It serves tests and one benchmark."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

from kvd.errors import Unavailable

SOURCE = Path(__file__).with_suffix(".cc")


def header_folders() -> list[Path]:
    """Those with a cuda.h: Triton's own, and the toolkit's."""
    triton = importlib.util.find_spec("triton")
    own = (
        [Path(triton.origin).parent / "backends/nvidia/include"] if triton and triton.origin else []
    )
    return [f for f in [*own, Path("/usr/local/cuda/include")] if (f / "cuda.h").exists()]


def build(folder: Path) -> Path:
    """Makes a libcuda.so.1 in the folder."""
    if not shutil.which("g++") or not header_folders():
        raise Unavailable("the stand-in driver cannot be built; install g++, and triton for cuda.h")
    library, headers = folder / "libcuda.so.1", f"-I{header_folders()[0]}"
    flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", headers]
    subprocess.run(["g++", *flags, SOURCE, "-o", library], check=True)
    return library
