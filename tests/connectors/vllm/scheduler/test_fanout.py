"""The hit of an engine that spans nodes, each of which has a stage of its layers."""

import pytest
import torch

import kvd
from kvd.connectors.common.leases import Leases
from kvd.connectors.vllm.messages import Node, Plan
from kvd.connectors.vllm.scheduler.fanout import Fanout
from kvd.connectors.vllm.settings import Settings
from tests.daemons import Daemon, wait_until

SHAPE = {"layers": 2, "kv_heads": 1, "head_dim": 8, "dtype": "uint8", "planes": 1}
KEYS = [bytes([number]) for number in range(10)]


@pytest.fixture(scope="module")
def daemons(daemon):
    with Daemon() as other:
        yield daemon, other


def store(daemon, model, stage, ends):
    """Puts all blocks of the full group, and of the other what it takes to resume at `ends`."""
    with kvd.connect(daemon.socket, timeout=60) as client:
        for name, group in model.groups.items():
            pages = [torch.ones(len(KEYS), 1 if group.state else 4, 8, dtype=torch.uint8)]
            cache = client.attach(model, pages, layout="BND", shard=stage, group=name)
            for end in ends:
                places = model.needed(end, name)
                cache.put([KEYS[place] for place in places], places).result()


@pytest.mark.parametrize("gaps", [{"state": True}, {"window": 4}], ids=["state", "window"])
@pytest.mark.parametrize(
    ("ends", "common"),
    [([(2, 5, 9), (2, 7)], 2), ([(7, 9), (7,)], 7), ([(9,), (7,)], 0)],
    ids=["earlier", "shorter", "none"],
)
def test_a_hit_ends_where_every_node_can_resume(daemons, request, gaps, ends, common):
    groups = {"full": kvd.Group(**SHAPE), "gaps": kvd.Group(**SHAPE, **gaps)}
    model = kvd.Model(request.node.name, block_tokens=4, groups=groups)
    stages = [kvd.Shard(layers=[0]), kvd.Shard(layers=[1])]
    for node in zip(daemons, stages, ends, strict=True):
        store(node[0], model, *node[1:])
    nodes = {"first": Node(0, stages[:1]), "second": Node(1, stages[1:])}
    settings = Settings(daemons[0].socket, timeout=60)
    fanout = Fanout(settings, Plan(model, {}, {}, nodes, "first"))
    second = Leases(daemons[1].socket, 60, model, stages[1:])

    def step():
        while fanout.outbox:
            second.submit(fanout.outbox.pop(0))
        fanout.collect(second.answers())
        return True

    def leases():
        return [s.count for d in daemons for s in d.status().leases if s.model == model.name]

    query = fanout.ask("lookup", KEYS)
    wait_until(lambda: step() and query.answered)
    assert (query.count, query.call.keys) == (common, KEYS)
    if common:
        wait_until(lambda: step() and leases() == [1, 1])
    fanout.release(query)
    wait_until(lambda: step() and not leases())
    fanout.close()
    second.close()
