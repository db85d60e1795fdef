"""Compiles the daemon's loops as the package is built, so that no start has to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithMachineCode(build_py):
    def run(self) -> None:
        super().run()
        root = Path("." if self.editable_mode else self.build_lib).resolve()
        native = root / "kvd" / "system" / "native"
        if not self.editable_mode:
            shutil.rmtree(native / "machine-code", ignore_errors=True)
        # The cache is then the package's own folder, and no other can stand in for it.
        env = os.environ | {"CACHE_DIRECTORY": str(native), "XDG_CACHE_HOME": str(native)}
        command = [sys.executable, "-B", "-m", "kvd.daemon.precompile"]
        # A worker needs none of it, and may be on a system where the daemon cannot run.
        if subprocess.run(command, cwd=root, env=env).returncode:
            self.warn("kvd's loops did not compile; `kvd serve` will try at its first start")


setup(cmdclass={"build_py": BuildWithMachineCode})
