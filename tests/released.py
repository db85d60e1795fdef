"""The last release, from git's history, for tests of old and new together."""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

COMMIT = "6e5b3dd"
ROOT = Path(__file__).parents[1]


@functools.cache
def tree():
    """A folder with the released package. It stays, with its compiled code, for the next run."""
    folder = ROOT / "build" / f"released-{COMMIT}"
    if not folder.exists():
        archive = subprocess.run(["git", "archive", COMMIT, "kvd"], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip("this needs a clone with its history")
        folder.parent.mkdir(exist_ok=True)
        unpacked = tempfile.mkdtemp(dir=folder.parent)
        subprocess.run(["tar", "-x", "-C", unpacked], input=archive.stdout, check=True)
        with suppress(OSError):  # another process of the tests was first
            os.rename(unpacked, folder)
    return folder


def prefix():
    """What goes before `python -m kvd` to make it the release's."""
    return ["env", f"--chdir={tree()}"]


def interpreter():
    """An executor with one process, in which `import kvd` gives the release."""
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, spawn, initializer=_import_from, initargs=(tree(),))


def _import_from(folder):
    sys.path.insert(0, str(folder))
    import kvd

    assert Path(kvd.__file__).is_relative_to(folder)
