from contextlib import ExitStack

import pytest

from tests.peer.nodes import started


@pytest.fixture(scope="session")
def three_nodes():
    with ExitStack() as stack:
        over_tcp = {"env": {"UCX_TLS": "tcp"}}
        nodes = started(stack, {}, {"host_layout": "NHD"} | over_tcp, {"peer_listen": None})
        yield nodes
        for node in nodes:
            node.check_health()


@pytest.fixture
def source(three_nodes):
    return three_nodes[0]


@pytest.fixture
def nhd_source(three_nodes):
    """Its memory is not read, as if it were on another host."""
    return three_nodes[1]


@pytest.fixture
def reader(three_nodes):
    """It has no peer port."""
    return three_nodes[2]


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered
