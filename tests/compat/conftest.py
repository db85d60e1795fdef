from contextlib import ExitStack

import pytest

from tests import released
from tests.compat.surface import scraped
from tests.end_to_end.tenants.helpers import Host
from tests.peer.nodes import started


@pytest.fixture(scope="session")
def both_releases():
    with ExitStack() as stack:
        new = stack.enter_context(Host({"red": "1MiB"}))
        new.launch()
        old, other_new = started(stack, {"prefix": released.prefix()}, {"peer_listen": None})
        new.wait_ready()
        nodes = old, new, other_new
        for node in nodes:
            node.first_scrape = scraped(node.flags["metrics_listen"])
        yield nodes
        for node in nodes:
            node.check_health()


@pytest.fixture
def old(both_releases):
    """The released daemon."""
    return both_releases[0]


@pytest.fixture
def new(both_releases):
    return both_releases[1]


@pytest.fixture
def other_new(both_releases):
    """It has no peer port."""
    return both_releases[2]


@pytest.fixture(scope="session")
def in_release():
    """Calls a function in a process where `kvd` is the released package."""
    with released.interpreter() as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result(200)
