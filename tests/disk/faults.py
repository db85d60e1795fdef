"""Makes the drives of this process hang or fail, below kvd's own checks of them."""

import errno
import os
import subprocess
import threading
from contextlib import contextmanager

import pytest

from kvd.disk.drive import batch


class Clock:
    """The scheduler's time, which moves only when a test says so."""

    now = 0.0

    def monotonic(self):
        return self.now


@contextmanager
def mounted(path, *arguments):
    path.mkdir(exist_ok=True)
    if subprocess.run(["mount", *arguments, path], capture_output=True).returncode:
        pytest.skip("this user cannot mount")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], capture_output=True)


def path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")


class Faults:
    """Harms the reads, writes and syncs of the files under `folder`, until `mend`."""

    def __init__(self, monkeypatch, folder):
        self.folder, self.errors, self.hanging = f"{folder}/", {}, ()
        self.hung, self.order = [], []
        self._mended = threading.Event()
        move, fdatasync = batch.move, os.fdatasync

        def faulty_move(fd, rows, write, *rest):
            return self._meet(fd, "write" if write else "read") or move(fd, rows, write, *rest)

        def faulty_sync(fd):
            if code := self._meet(fd, "sync"):
                raise OSError(code, os.strerror(code))
            fdatasync(fd)

        monkeypatch.setattr(batch, "move", faulty_move)
        monkeypatch.setattr(os, "fdatasync", faulty_sync)

    def fail(self, *calls, code=errno.EIO):
        self.errors = dict.fromkeys(calls, code)

    def hang(self, *calls):
        """A hung call is carried out when the drive is mended."""
        self._mended, self.hanging = threading.Event(), calls

    def mend(self):
        self.errors, self.hanging, self.hung = {}, (), []
        self._mended.set()

    def _meet(self, fd, call):
        if fd < 0 or not path_of(fd).startswith(self.folder):
            return 0
        self.order.append(call)
        if call in self.hanging:
            self.hung.append(call)
            self._mended.wait()
        return self.errors.get(call, 0)
