import pytest

from tests.peer.directory.servers import Server, ServerCluster


@pytest.fixture(scope="session")
def redis_7():
    with Server("redis-server") as server:
        yield server


@pytest.fixture(scope="session")
def valkey_cluster():
    with ServerCluster("valkey-server") as cluster:
        yield cluster


@pytest.fixture(params=["redis_7", "valkey_cluster"])
def backend(request):
    """Each kind of directory, empty. Tests that stop a server start one of their own."""
    running = request.getfixturevalue(request.param)
    running.wipe()
    return running


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def quick_heartbeat(monkeypatch):
    """A short ttl would do too, but its renewals would hide a refill that never came."""
    monkeypatch.setattr("kvd.peer.directory.service._HEARTBEAT_SECONDS", 0.1)
