"""Which of an engine's saves a full pool may decline, and what routers then hear."""

from tests.connectors.crowds import crowd
from tests.connectors.vllm.routers.test_hints import envelope, on, retain, serve
from tests.connectors.vllm.simulator import PREFILL, text
from tests.daemons import wait_until


def test_only_what_nobody_counts_on_is_declined_and_routers_hear_of_the_rest(node):
    crowd(node.daemon)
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
