"""Tenants through reloads and restarts, and the files of their sockets."""

from tests.daemon.helpers import run_kvd
from tests.daemon.test_reload import hang_up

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
