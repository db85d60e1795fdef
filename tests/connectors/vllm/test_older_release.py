"""Runs some of these tests again on vLLM 0.28, the last release that has cross-layer blocks."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
TESTS = [
    "cross_layer_checks.py",
    "test_gate.py::test_the_same_engine",
    "identity/test_names.py::test_every_field_is_classified",
    "identity/test_names.py::test_every_environment_variable_is_classified",
    "identity/test_names.py::test_every_worker_method_is_classified",
    "identity/test_names.py::test_environment",
    "identity/test_requests.py::test_every_field_is_classified",
    "scheduler/test_handoff.py::test_every_length",
    "scheduler/test_failures.py::test_the_daemon_is_killed_during_a_load",
]


def test_older_release():
    paths = [str(Path(sys.prefix, "older")), os.environ["PYTHONPATH"]]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *(f"{HERE}/{test}" for test in TESTS)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-2000:]
