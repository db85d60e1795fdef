"""A slot of the cluster moves to another primary, in the steps of `valkey-cli --cluster`."""

import pytest

from kvd.peer.directory import metrics
from tests.peer.directory.nodes import chain, in_fleet, small_model, until
from tests.peer.directory.servers import ServerCluster

MODEL = small_model("migration")


@pytest.fixture(scope="module")
def cluster():
    """Not the shared one, whose tests count on even slots."""
    with ServerCluster() as running:
        yield running


class Migration:
    def __init__(self, cluster, slot, old, new):
        self._cluster, self._slot, self._old, self._new = cluster, slot, old, new
        self._set(new, "IMPORTING", old)
        self._set(old, "MIGRATING", new)

    def move(self, count):
        if keys := self._old.client.execute_command("CLUSTER", "GETKEYSINSLOT", self._slot, count):
            self._old.client.migrate("127.0.0.1", self._new.port, keys, 0, 60_000)

    def finish(self):
        self.move(10**6)
        for server in (self._new, *self._cluster.servers):
            self._set(server, "NODE", self._new)

    def _set(self, server, state, other):
        name = other.client.execute_command("CLUSTER", "MYID")
        server.client.execute_command("CLUSTER", "SETSLOT", self._slot, state, name)


@pytest.mark.parametrize("most_held", [2048, 2])
def test_other_slots_go_on_and_the_moved_one_catches_up(
    quick_heartbeat, monkeypatch, cluster, most_held
):
    monkeypatch.setattr("kvd.peer.directory.hints._MOST_HELD", most_held)
    cluster.wipe()
    old, new, _ = cluster.servers
    before, during = chain(640, "before"), chain(640, "during")

    def buckets():
        return {key for one in cluster.servers for key in one.client.keys("*[0-9a-f]")}

    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        await source.put(MODEL, before)
        await until(lambda: len(buckets()) == len(before), "the first hints")
        key = min(old.client.keys("*nodes"))
        slot = old.client.execute_command("CLUSTER", "KEYSLOT", key)
        migration = Migration(cluster, slot, old, new)
        migration.move(3)
        failures = []
        for node in (source, reader):
            monkeypatch.setattr(node.directory, "_failed", failures.append)
        refills = metrics.REFILLS._value.get()

        await source.put(MODEL, during)
        await until(lambda: failures or len(buckets()) > len(before) + 600, "the other hints")
        assert len(buckets()) < len(before + during)
        assert await reader.locate(MODEL, during) == [source.address]

        migration.finish()
        await until(lambda: failures or len(buckets()) == len(before + during), "the slot's hints")
        await reader.finds_each(MODEL, before + during, source)
        assert not failures
        assert (metrics.REFILLS._value.get() > refills) == (most_held == 2)

    in_fleet(cluster.url, scenario)
