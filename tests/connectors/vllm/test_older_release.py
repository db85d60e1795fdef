"""Runs some of these tests again on vLLM 0.34, and on 0.28, the last with cross-layer blocks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BOTH = [
    "identity/test_names.py::test_every_field_is_classified",
    "identity/test_names.py::test_every_environment_variable_is_classified",
    "identity/test_names.py::test_every_worker_method_is_classified",
    "identity/test_names.py::test_environment",
    "identity/test_requests.py::test_every_field_is_classified",
    "scheduler/test_failures.py::test_the_daemon_is_killed_during_a_load",
]
TESTS = {
    "older": [
        "cross_layer_checks.py",
        "test_gate.py::test_the_same_engine",
        "scheduler/test_handoff.py::test_every_length",
        *BOTH,
    ],
    # test_releases.py has its reuse and its hand-offs.
    "previous": [
        "previous_release_checks.py",
        "identity/test_names.py::test_keys_cover_the_tokens_that_a_drafter_reads",
        *BOTH,
    ],
}


@pytest.mark.parametrize("folder", TESTS)
def test_older_release(folder):
    paths = [str(Path(sys.prefix, folder)), os.environ["PYTHONPATH"]]
    tests = [f"{HERE}/{test}" for test in TESTS[folder]]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *tests],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-20000:] + done.stderr[-2000:]
