"""Tenants through reloads and restarts, and the files of their sockets."""

import os
import stat

import pytest

import kvd
from kvd.v1 import kvd_pb2 as pb
from tests.daemon.helpers import run_kvd
from tests.daemon.test_reload import hang_up
from tests.daemons import wait_until
from tests.end_to_end.tenants.helpers import Host, count, pulled, twin
from tests.peer.nodes import Blocks

SHARES = {"red": "25%", "blue": "8MiB"}


def shares(host):
    return {row.name: row.share_bytes >> 20 for row in host.status().tenants}


def test_a_reload_changes_shares_and_names_what_needs_a_restart(host):
    def reloaded(tenants, **more):
        host.configure(tenants, **more)
        return hang_up(host)

    assert reloaded(SHARES | {"red": "50%"}) == "info: reloaded tenants.red.share"
    assert shares(host) == {"": 24, "red": 32, "blue": 8}
    assert "nothing has changed" in reloaded({"red": "75%", "blue": "50%"})
    # Until the restart, blue is there, and keeps its share.
    assert reloaded({"red": 1}).endswith("needed for tenants.red.share, removing tenants.blue")
    assert shares(host) == {"": 24, "red": 32, "blue": 8}
    assert reloaded(SHARES | {"new": 0.1}, groups={"blue": 9481}) == (
        "warning: reloaded tenants.red.share; "
        "a restart is needed for tenants.blue.group, adding tenants.new"
    )
    assert reloaded(SHARES) == "info: reloaded no setting"
    assert shares(host) == {"": 40, "red": 16, "blue": 8}


def test_a_tenant_without_a_share_has_a_status(hosts):
    hosts[1]["green"].clear()
    shown = run_kvd("status", "--socket", hosts[1]["green"].socket)
    assert (shown.returncode, shown.stderr) == (0, "")


@pytest.mark.parametrize("keeps_pool", [True, False])
def test_tenants_outlast_a_restart_and_one_that_left_the_file_serves_nobody(tmp_path, keeps_pool):
    tier = {"disk_path": tmp_path, "disk_size": "64MiB"}
    tier = {"pool_file": tmp_path / "pool"} if keeps_pool else tier
    blocks, group = Blocks(2), 9481 if os.geteuid() == 0 else os.getgid()
    twins = {tenant: twin(blocks, mark) for mark, tenant in enumerate(["", "red", "blue"])}
    prefix = ["sh", "-c", 'umask 077; exec "$@"', "sh"]
    with Host(SHARES, peer_listen=None, prefix=prefix, **tier) as host:
        host.configure(SHARES, groups={"red": group})
        host.start()
        for tenant, own in twins.items():
            host[tenant].put(own)
        if not keeps_pool:
            host.call("Flush", pb.FlushRequest())
        assert "can pose as a node" in host.log

        host.disconnect()
        host.configure({"red": "25%", "green": "25%"}, "peer_allow = []", {"red": group})
        host.restart()
        wait_until(lambda: not host.status().disk_loading)
        assert host.log.count("can pose as a node") == 1
        for tenant in ("", "red"):
            assert pulled(host[tenant], blocks) == 2 and host[tenant].has(twins[tenant])
        assert pulled(host["green"], blocks) == 0
        with pytest.raises(kvd.Unavailable):
            count(host["blue"], blocks)
        left = host.status().tenants[-1]
        assert (left.name, left.socket, left.share_bytes) == ("blue", "", 0)
        assert not keeps_pool or "the settings have no tenant blue" in host.log
        assert not run_kvd("clear", "--tenant", "blue", "--socket", host.socket).returncode
        assert list(shares(host)) == ["", "red", "green"]

        folder = host.folder / "red"
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
        assert modes == {"kvd.sock": 0o660, "kvd.sock.side": 0o660, "kvd.sock.lock": 0o600}
        assert stat.S_IMODE(folder.stat().st_mode) == 0o750
        assert {path.stat().st_gid for path in (folder, *folder.iterdir())} == {group}
        assert host.stop() == 0 and os.listdir(folder) == ["kvd.sock.lock"]
