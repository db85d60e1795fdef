"""Real daemons that share a directory."""

import torch

import kvd
from tests import oracle
from tests.daemons import Daemon, free_port, wait_until

SHAPE = {"layers": 4, "kv_heads": 4, "head_dim": 8, "dtype": torch.float32}
KV = oracle.whole_kv(4, 8 * 16, 4, 8)


def launch(stack, url, *flag_sets):
    """A daemon for each dict of flags, started side by side, with a peer port and a `client`."""
    daemons = []
    for flags in flag_sets:
        own = {"directory": url, "directory_timeout": 30, "peer_listen": f"127.0.0.1:{free_port()}"}
        daemons.append(stack.enter_context(Daemon(start=False, **own | flags)))
        daemons[-1].launch()
    for daemon in daemons:
        daemon.wait_ready()
        daemon.client = stack.enter_context(kvd.connect(daemon.socket, timeout=60))
    return daemons


def pulled(daemon, model, keys, **keywords):
    with daemon.client.pull(model, keys, **keywords).result(60) as lease:
        return lease.count


def wait_for_pull(daemon, model, keys, count, **keywords):
    wait_until(lambda: pulled(daemon, model, keys, **keywords) == count, f"a pull of {count}")
