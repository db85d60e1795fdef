"""Faults of a running daemon's drives. None needs root."""

import os
import resource
import time
from contextlib import suppress
from pathlib import Path

from tests.disk import damage
from tests.disk.damage import PAGE


def harm_drive(rng, daemon):
    """One fault on one of the daemon's drives. Returns its name."""
    folder = Path(rng.choice(daemon.flags["disk_path"].split(",")))
    # A drive that fails serves nothing for a while, so most faults leave it running.
    (fault,) = rng.choices([_damaged, _truncated, _deleted, _gone, _full], [6, 1, 1, 1, 1])
    with suppress(FileNotFoundError):  # the daemon may not have made the files again yet
        fault(rng, daemon, folder)
    return f"drive {fault.__name__[1:]}"


def _damaged(rng, daemon, folder):
    for path in folder.iterdir():
        pages = path.stat().st_size // PAGE
        for _ in range(min(pages, 1 + pages // 200)):
            offset = rng.randrange(pages * PAGE)
            if how := rng.choice([damage.flip_bit, damage.tear, None]):
                how(path, offset)
            else:
                damage.misplace(path, offset // PAGE * PAGE, rng.randrange(pages) * PAGE)


def _truncated(rng, daemon, folder):
    for path in _one_file(rng, folder):
        os.truncate(path, rng.randint(0, path.stat().st_size))


def _deleted(rng, daemon, folder):
    for path in _one_file(rng, folder):
        path.unlink()


def _gone(rng, daemon, folder):
    """The folder leads nowhere, and then comes back as it was. It is a link, to swap at once."""
    target, spare = folder.readlink(), folder.with_suffix(".new")
    for place, seconds in (os.devnull, rng.uniform(0.5, 2.5)), (target, 0):
        spare.symlink_to(place)
        spare.replace(folder)
        time.sleep(seconds)


def _full(rng, daemon, folder):
    """The kernel refuses the daemon's writes beyond the first MiB of any file."""
    pid, kind = daemon.process.pid, resource.RLIMIT_FSIZE
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (1 << 20, before[1]))
    time.sleep(rng.uniform(0.5, 2.5))
    resource.prlimit(pid, kind, before)


def _one_file(rng, folder):
    files = sorted(folder.iterdir())
    return rng.sample(files, min(len(files), 1))


def make_drives(root, name, count):
    """A `disk_path` of folders that `harm_drive` can take away."""
    links = [Path(root, f"{name}-{number}") for number in range(count)]
    for link in links:
        link.with_suffix(".drive").mkdir()
        link.symlink_to(link.with_suffix(".drive"))
    return ",".join(map(str, links))


def check_size(daemon):
    for folder in daemon.flags["disk_path"].split(","):
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        assert size <= daemon.flags["disk_size"], f"{folder} takes {size} bytes"
