"""Gets the kernel's machine code: from the cache, or from a process that compiles it.

A process of its own, because Triton may import torch, and leaves hundreds of MB behind.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from kvd.errors import Unavailable

_HERE = Path(__file__).parent
_SOURCES = (_HERE / "kernel.py", _HERE / "launch.py", _HERE.parents[1] / "geometry" / "plan.py")
_COMPILE_SECONDS = 300
_DIGEST_BYTES = 32
_PTX_CAPABILITY = 80  # later GPUs run its PTX too, which is not so of the sm_90a that Triton emits


def triton_version() -> str | None:
    # Nightly builds of torch bring it under another name.
    for distribution in ("triton", "pytorch-triton"):
        with suppress(importlib.metadata.PackageNotFoundError):
            return importlib.metadata.version(distribution)
    return "of unknown version" if importlib.util.find_spec("triton") else None


def cubin_for(capability: int) -> bytes:
    return _code_for(capability, "cubin")


def ptx_for(capability: int) -> bytes:
    """For a driver that is older than Triton's assembler, and so compiles the rest itself."""
    return _code_for(min(capability, _PTX_CAPABILITY), "ptx")


def _code_for(capability: int, form: str) -> bytes:
    version = triton_version()
    if not version:
        raise Unavailable("Triton is not installed; install triton")
    digest = hashlib.sha256(b"".join([version.encode(), *(p.read_bytes() for p in _SOURCES)]))
    path = _cache_folder() / f"sm{capability}-{digest.hexdigest()[:16]}.{form}"
    with suppress(OSError):
        # The driver takes no length with a cubin, so a torn one must not reach it.
        kept = path.read_bytes()
        if kept[:_DIGEST_BYTES] == hashlib.sha256(kept[_DIGEST_BYTES:]).digest():
            return kept[_DIGEST_BYTES:]
    code = _compile(capability, form)
    with suppress(OSError):  # then the next start compiles it again
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _cache_folder() -> Path:
    user = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "kvd"
    return Path(os.environ.get("CACHE_DIRECTORY") or user)


def _compile(capability: int, form: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="kvd-triton-") as folder:
            output = Path(folder, form)
            subprocess.run(
                [sys.executable, "-m", "kvd.copy.cuda.kernel", str(capability), form, output],
                env=os.environ | {"TRITON_CACHE_DIR": folder, "TRITON_INTERPRET": "0"},
                cwd=_HERE.parents[2],  # where Python looks first, so that it finds this kvd
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_COMPILE_SECONDS,
                check=True,
            )
            return output.read_bytes()
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        raise Unavailable(
            f"Triton did not compile it for sm_{capability} ({said[-500:] or error}); "
            "install a Triton that supports this GPU, and give the daemon a writable /tmp"
        ) from None
