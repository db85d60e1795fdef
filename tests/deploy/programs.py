"""The programs that check what is in deploy/."""

import shutil
import subprocess
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"

_SOURCES = {
    "kustomize": "micromamba install -p .venv-tools -c conda-forge kustomize",
    "prometheus": "apt-get install prometheus",
    "promtool": "apt-get install prometheus",
    "systemd-analyze": "apt-get install systemd",
    "systemd-sysusers": "apt-get install systemd",
}


def program(name):
    found = shutil.which(name) or shutil.which(name, path=ROOT / ".venv-tools/bin")
    return found or pytest.skip(f"{name} is missing: {_SOURCES[name]}")


def run(name, *arguments, **options):
    """All that the program prints. It must succeed."""
    done = subprocess.run([program(name), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return page.read().decode()
