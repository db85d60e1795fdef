from contextlib import ExitStack

import pytest

from tests.daemons import wait_until
from tests.end_to_end.tenants.helpers import Host
from tests.peer.directory.servers import Server


@pytest.fixture(scope="package")
def hosts(tmp_path_factory):
    """Two nodes with a Valkey. Only the first has the tenant blue, a disk and a pool file."""
    folder = tmp_path_factory.mktemp("tenants")
    with ExitStack() as stack:
        url = stack.enter_context(Server("valkey-server")).url
        both = {"directory": url, "directory_timeout": 30, "peer_timeout": 30}
        kept = {"disk_path": folder / "disk", "disk_size": "256MiB", "pool_file": folder / "pool"}
        hosts = [
            stack.enter_context(Host({"red": "25%", "blue": "8MiB"}, **both, **kept)),
            stack.enter_context(Host({"red": 0.5, "green": 0}, **both)),
        ]
        for host in hosts:
            host.launch()
        for host in hosts:
            host.wait_ready()
        yield hosts
        for host in hosts:
            host.check_health()


@pytest.fixture
def host(hosts):
    """The first node, once an earlier test's blocks, workers and watchers have gone."""
    hosts[0].clear()
    wait_until(lambda: not (status := hosts[0].status()).workers and not status.watchers)
    return hosts[0]
