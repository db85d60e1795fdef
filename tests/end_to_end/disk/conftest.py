from contextlib import ExitStack

import pytest

from tests import released
from tests.end_to_end.disk.helpers import POOL
from tests.peer.directory.servers import Server
from tests.peer.nodes import started


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    """Two nodes with disks, and a released one, around a directory."""
    root = tmp_path_factory.mktemp("drives")
    with ExitStack() as stack:
        directory = stack.enter_context(Server())
        shared = {"directory": directory.url, "directory_timeout": 30, "peer_timeout": 30}
        disk = {"pool_size": POOL, "disk_size": "64MiB", "disk_write_limit": "off"}
        nodes = started(
            stack,
            shared | disk | {"disk_path": f"{root}/a0,{root}/a1"},
            shared | disk | {"disk_path": root / "b", "disk_size": "16MiB"},
            shared | {"prefix": released.prefix(), "peer_listen": None},
        )
        yield nodes
        for node in nodes:
            node.check_health()


@pytest.fixture
def node(site):
    for one in site:
        one.clear()
    return site[0]


@pytest.fixture
def other(node, site):
    return site[1]


@pytest.fixture
def old(node, site):
    return site[2]
