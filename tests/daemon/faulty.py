"""A real daemon in which a copy, an unmap or the event loop hangs for as long as a test wants."""

import importlib
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.daemons import Daemon, wait_until

_PLACES = {
    "copy": ("kvd.copy.cpu.mover", "copy_rows"),
    "unmap": ("kvd.system.mapping", "unmap"),
    "loop": ("kvd.store.index.prefix", "resuming"),
}


class FaultyDaemon(Daemon):
    def __init__(self, **flags):
        super().__init__(start=False, **flags)
        self.prefix += [sys.executable, "-m", __name__, str(self.folder)]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    @contextmanager
    def hanging(self, place):
        """Yields a function that waits until the daemon has run into it."""
        reached = self.folder / f"{place}-reached"
        reached.unlink(missing_ok=True)
        (self.folder / place).touch()
        try:
            yield lambda: wait_until(reached.exists, f"the daemon to reach its {place}")
        finally:
            (self.folder / place).unlink()


def _gated(function, gate):
    def call(*arguments, **keywords):
        while gate.exists():
            gate.with_name(f"{gate.name}-reached").touch()
            time.sleep(0.01)
        return function(*arguments, **keywords)

    return call


if __name__ == "__main__":
    from kvd.cli import main

    for place, (module_name, name) in _PLACES.items():
        module = importlib.import_module(module_name)
        setattr(module, name, _gated(getattr(module, name), Path(sys.argv[1], place)))
    del sys.argv[1 : sys.argv.index("serve")]
    main()
