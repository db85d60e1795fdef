"""The disk's targets, each as a ratio in one run."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from kvd.bench import pauses
from kvd.bench.disk import hits, speeds, start
from kvd.bench.local_daemon import disk_folder
from kvd.bench.report import Judged, Result
from kvd.errors import InvalidRequest


def run(path: str) -> Iterator[Judged | Result]:
    """Measure the drive that `path` is on."""
    if not shutil.which("fio"):
        raise InvalidRequest("the disk is measured against fio; install it (Debian: fio)")
    for part in speeds.restores_and_writes, speeds.copies, hits.run, start.run, pauses.with_a_disk:
        with disk_folder(path) as folder:
            yield from part(Path(folder))
