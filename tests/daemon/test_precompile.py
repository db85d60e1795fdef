"""What is compiled as the package is built."""

import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path


def test_it_imports_only_what_the_build_installs():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    required = re.findall(
        r'"([\w-]+)', re.search(r"^requires = \[(.*?)\]", project, re.M | re.S)[1]
    )
    program = (
        "from sys import modules as m; a = {*m}; import kvd.daemon.precompile; print(*{*m} - a)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    owners = packages_distributions()
    used = {owner for name in modules for owner in owners.get(name, ())}
    assert "numpy" in used
    assert used - {"kvd", "llvmlite"} <= set(required)
