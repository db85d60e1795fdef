"""Which of an engine's saves a full pool may decline, and what routers then hear."""

import itertools

import torch

import kvd
from tests.connectors.vllm.routers.test_hints import envelope, on, retain, serve
from tests.connectors.vllm.simulator import PREFILL, text
from tests.daemons import wait_until

_numbers = itertools.count()


def crowd(node):
    """Fills the pool with 128 blocks that keep coming, among prompts that never do."""
    model = kvd.Model("crowd", block_tokens=64, layers=1, kv_heads=4, head_dim=64, dtype="float32")
    pages = kvd.shared_empty((2, 1, 64, 4, 64), dtype=torch.float32)

    def chain(length):
        return [b"%d" % next(_numbers) for _ in range(length)]

    popular = [chain(16) for _ in range(8)]
    with kvd.connect(node.daemon.socket, timeout=60) as client:
        cache = client.attach(model, [pages], layout="KBNHD")
        for _ in range(24):
            for keys in [chain(15), *popular]:
                client.lookup(model, keys)
                cache.put(keys, [0] * len(keys)).result(60)


def test_only_what_nobody_counts_on_is_declined_and_routers_hear_of_the_rest(node):
    crowd(node)
    serve(node, text(65))  # so that the pool knows the size of the engine's blocks
    prompt = serve(node, text(961))
    declined = node.daemon.metric("kvd_declined_blocks_total")
    stored = node.lookup(prompt)
    assert 0 < stored < 960
    node.agrees(prompt, stored)

    assert node.lookup(serve(node, text(961), envelope(retain("kept", ttl_s=0.001)))) == 960
    tokens = text(961)
    (output,) = on(node, lambda server: server.finish(server.add(tokens, 1, PREFILL)))
    stored = node.lookup(node.last(tokens))
    on(node, lambda server: server.refuse(output.kv_transfer_params))
    wait_until(lambda: not node.daemon.metric("kvd_leases") + node.daemon.metric("kvd_retentions"))
    assert stored == 960
    assert node.daemon.metric("kvd_declined_blocks_total") == declined
