"""The hardware and the versions that the figures belong to."""

import os
import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = re.split(r"[-+]", platform.release())[0]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {processor} with {memory:.0f} GiB, "
        f"Linux {kernel} and Python {platform.python_version()}"
    )


def versions(venv: str, packages: Iterable[str]) -> list[str]:
    path = [str(folder) for folder in Path(venv).glob("lib/python*/site-packages")]
    return [
        f"{package} {found.version}"
        for package in packages
        for found in metadata.distributions(name=package, path=path)
    ]
