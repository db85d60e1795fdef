"""The hardware and the versions that the figures belong to."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

_PACKAGES = {
    ".venv": ["kvd", "grpcio", "nixl", "numba", "torch"],
    ".venv-peers": ["lmcache", "mooncake-transfer-engine-non-cuda"],
    ".venv-vllm": ["vllm"],
}


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = re.split(r"[-+]", platform.release())[0]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor} with {memory:.0f} GiB, "
        f"Linux {kernel} and Python {platform.python_version()}"
    )


def versions() -> list[str]:
    """Of those that are installed."""
    found = []
    for venv, names in _PACKAGES.items():
        path = [str(folder) for folder in Path(venv).glob("lib/python*/site-packages")]
        for name in names:
            found += [
                f"{name} {one.version}" for one in metadata.distributions(name=name, path=path)
            ]
    return found
