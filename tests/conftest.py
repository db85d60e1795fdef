import itertools

import pytest

import kvd
from tests.daemons import Daemon

_names = itertools.count()


@pytest.fixture(scope="session")
def daemon():
    """One daemon for all tests that do not harm it. Use `name` to keep models apart."""
    with Daemon(pool_size="256MiB") as running:
        yield running
        assert running.process.poll() is None, running.log
        assert "Traceback" not in running.log, running.log[running.log.find("Traceback") :][:3000]


@pytest.fixture
def client(daemon):
    with kvd.connect(daemon.socket, timeout=60) as connected:
        yield connected


@pytest.fixture
def name():
    """A model name that no other test uses."""
    return f"model-{next(_names)}"
