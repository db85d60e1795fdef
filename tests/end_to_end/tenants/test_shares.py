"""A real daemon gives each tenant its share, whatever the others do."""

import signal
from contextlib import suppress

import kvd
from tests.daemons import wait_until
from tests.end_to_end.tenants.helpers import Host, count
from tests.peer.nodes import Blocks

POOL = 8 << 20


def fill(view, size, grasp=False):
    """Put new prompts of at most `size` bytes together, and perhaps lease and retain them."""
    prompts = []
    while (blocks := Blocks(8)).data.nbytes * (len(prompts) + 1) <= size:
        view.put(blocks)
        prompts.append(blocks)
        if grasp:
            view.client.retain(blocks.model, blocks.keys, id=str(len(prompts)))
            with suppress(kvd.PoolFull):
                view.client.lease(blocks.model, blocks.keys, ttl=600)
    return prompts


def test_a_share_outlasts_floods_leases_retentions_a_restart_and_a_reload(tmp_path):
    with Host({"red": "50%", "blue": "50%"}, pool_size=POOL, pool_file=tmp_path / "pool") as host:
        host.start()
        fill(host["red"], 2 * POOL, grasp=True)
        assert host.metric("kvd_tenant_stored_bytes", tenant="red") > 0.9 * POOL
        kept = fill(host["blue"], POOL // 2)
        assert host["blue"].client.retain(kept[0].model, kept[0].keys, id="first") == 8
        fill(host["red"], POOL)
        host.disconnect()
        host.restart()
        fill(host["red"], POOL, grasp=True)
        assert all(count(host["blue"], blocks) == 8 for blocks in kept)

        host.configure({"red": "25%", "blue": "75%"})
        host.process.send_signal(signal.SIGHUP)
        wait_until(lambda: host.metric("kvd_tenant_share_bytes", tenant="red") == POOL // 4)
        kept += fill(host["blue"], POOL // 4)
        fill(host["red"], POOL)
        assert all(count(host["blue"], blocks) == 8 for blocks in kept)
