"""Compiles the daemon's hot loops with numba, and keeps the machine code between starts."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba import extending

# Compiled code widens what it reads from a table: numba makes a float of signed with unsigned.
i64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` at its first call. It runs without the GIL, and cannot allocate."""
    folder = _cache_folder(Path(__file__).parents[1] / function.__module__.split(".")[1])
    config: Any = numba.config
    before, config.CACHE_DIR = config.CACHE_DIR, str(folder or "")
    try:
        # Without numba's runtime, passing arrays around costs no atomic reference counts.
        options: Any = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
        return numba.njit(nogil=True, cache=folder is not None, **options)(function)
    finally:
        config.CACHE_DIR = before


@cache
def _cache_folder(package: Path) -> Path | None:
    """A folder named after numba's version and all the source that the package can import.

    numba alone would miss a change in another file, whose functions or constants it has built in.
    """
    root = package.parent
    files = [*package.rglob("*.py"), *root.glob("geometry/*.py"), *root.glob("system/*.py")]
    sources = [path.read_bytes() for path in sorted(files)]
    digest = hashlib.sha256(b"".join([numba.__version__.encode(), *sources]))
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kvd"
    for parent in (os.environ.get("CACHE_DIRECTORY"), package / "__pycache__", user):
        if parent:
            folder = Path(parent) / f"numba-{digest.hexdigest()[:16]}"
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError:
                continue
            if os.access(folder, os.W_OK):
                return folder
    return None


@intrinsic
def fence(typing_context: Any) -> Any:
    """A memory fence: no store moves across it, in the compiler or the processor."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("acq_rel")

    return numba.void(), generate
