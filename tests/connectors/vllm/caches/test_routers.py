"""What a router comes to see of each family's caches."""

import msgspec
import pytest
from vllm.config import KVEventsConfig

from tests.connectors.vllm.routers.listener import EVENTS, Prompt, Router
from tests.connectors.vllm.simulator import text


@pytest.mark.parametrize("family", ["DeepSeek-V4", "DeepSeek-V4.1", "Llama-4", "GLM5-Next"])
def test_a_router_sees_the_hit_that_the_engine_then_loads(start, family):
    router, prompt = Router(), text(1100)

    def publish(batch):
        for event in msgspec.msgpack.decode(msgspec.msgpack.encode(batch))[1]:
            router.take(event)

    with start(family, kv_events_config=KVEventsConfig(**EVENTS)) as engine:
        engine.scheduler.kv_event_publisher.publish = publish
        engine.run(prompt)
        loaded, _ = engine.run(prompt)
        first = router.events[0]
        assert router.query(Prompt(prompt, []), first["block_size"]) == (loaded, loaded) > (0, 0)
        assert {(first["group_idx"], name) for name in router.held["CPU"]} <= router.own.keys()
