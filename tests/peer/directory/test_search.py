"""Which nodes a lookup gives, against real servers."""

import itertools
import random

import pytest

import kvd
from tests.peer.directory.nodes import chain, in_fleet, small_model
from tests.peer.directory.relay import Relay

MODEL = small_model("dense")
HYBRID = small_model("hybrid", full={}, window={"window": 12}, state={"state": True, "kv_heads": 1})


def test_a_chain_is_found_on_the_nodes_that_hold_it(backend):
    async def scenario(fleet):
        head, middle, tail, beyond, reader = await fleet.nodes(5)
        keys = chain(2048)
        await head.put(MODEL, keys[:700])
        await middle.put(MODEL, keys[700:701])
        await tail.put(MODEL, keys[701:1500])
        await beyond.put(MODEL, keys[1501:])  # past a gap, so of no use
        await fleet.settle(head, middle, tail, beyond)

        assert await reader.locate(MODEL, keys) == [head.address, middle.address, tail.address]
        assert await reader.locate(MODEL, keys[:3]) == [head.address]
        assert await head.locate(MODEL, keys) == [middle.address, tail.address]
        assert await head.locate(MODEL, keys[:700]) == []
        assert await reader.locate(MODEL, [b"other", *keys]) == []
        assert await reader.locate(small_model("other"), keys) == []
        assert await reader.locate(MODEL, []) == []

    in_fleet(backend.url, scenario)


def test_a_prompt_on_every_node_gives_a_few_and_hides_no_rare_part(backend):
    async def scenario(fleet):
        rare, reader, *crowd = await fleet.nodes(16, blocks=64)
        keys = chain(20)
        await rare.put(MODEL, keys, kvd.Shard(layers=range(4)))
        await fleet.settle(rare)
        for node in crowd:
            await node.put(MODEL, keys, kvd.Shard(layers=range(4, 8)))
        await fleet.settle(*crowd)

        answers = [await reader.locate(MODEL, keys[:1]) for _ in range(60)]
        assert all(rare.address in answer and 2 <= len(answer) <= 4 for answer in answers)
        # Readers spread over the holders that are listed, and the list does not grow with them.
        assert 4 <= len({address for answer in answers for address in answer} - {rare.address}) <= 8

    in_fleet(backend.url, scenario)


def test_every_node_of_an_engine_is_given_unless_one_node_has_all(redis_7):
    async def scenario(fleet):
        reader, whole, *stages = await fleet.nodes(10)
        keys = chain(100, "stages")
        for layer, node in enumerate(stages):
            for rank in range(2):
                await node.put(MODEL, keys, kvd.Shard(tp=(rank, 2), layers=[layer]))
        await reader.finds(MODEL, keys, *stages)
        await stages[0].finds(MODEL, keys, *stages[1:])
        assert await stages[0].locate(MODEL, keys, (kvd.Shard(layers=[0]),)) == []

        await whole.put(MODEL, keys)
        await fleet.settle(whole)
        answer = await reader.locate(MODEL, keys)
        assert answer[0] == whole.address and len(answer) <= 3

    in_fleet(redis_7.url, scenario)


def expected_count(held, nodes, length):
    """The largest count at which these nodes have what each group of HYBRID needs."""

    def have(group, places):
        return all(any(i in held[node][group] for node in nodes) for i in places)

    full = next((i for i in range(length) if not have("full", [i])), length)
    for count in range(full, 0, -1):
        if have("window", range(max(count - 3, 0), count)) and have("state", [count - 1]):
            return count
    return 0


def test_the_answer_reaches_as_far_as_the_whole_cluster_does(backend):
    async def scenario(fleet):
        nodes = await fleet.nodes(7, blocks=16384)
        reader, cases = nodes[0], []
        for seed in range(40):
            rng = random.Random(seed)
            keys = chain(rng.choice([5, 30, 400]), seed)
            held = {node: {"full": set(), "window": set(), "state": set()} for node in nodes}
            cuts = [0, *sorted(rng.sample(range(1, len(keys) + 1), 4))]
            for start, stop in itertools.pairwise(cuts):
                spans = {"full": start, "window": max(stop - 3, 0), "state": stop - 1}
                for group, first in spans.items():
                    for node in rng.sample(nodes, rng.choice([0, 1, 1, 1, 1, 1, 2, 2])):
                        held[node][group] |= set(range(first, stop))
                        await node.put(HYBRID, keys[first:stop], group=group)
            cases.append((keys, held))
        await fleet.settle(*nodes)

        gains = 0
        for keys, held in cases:
            answer = await reader.locate(HYBRID, keys)
            sources = [node for node in nodes if node.address in answer]
            best, local = (expected_count(held, some, len(keys)) for some in (nodes, [reader]))
            assert reader not in sources and len(sources) == len(answer)
            assert expected_count(held, [reader, *sources], len(keys)) == best
            assert bool(answer) == (best > local)
            gains += best > local
        assert gains > 15

    in_fleet(backend.url, scenario)


def test_a_model_with_only_a_window_needs_no_head(redis_7):
    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        model, keys = small_model("window only", only={"window": 12}), chain(2048)
        await source.put(model, keys[1230:1233])
        await reader.finds(model, keys, source)

    in_fleet(redis_7.url, scenario)


def test_a_chain_too_long_to_read_in_full_is_sampled(redis_7):
    async def scenario(fleet):
        head, tail, ends, reader = await fleet.nodes(4, blocks=8192)
        keys = chain(1 << 16, "long")
        await head.put(HYBRID, keys[:3000], group="full")
        await tail.put(HYBRID, keys[3000:9001], group="full")
        await ends.put(HYBRID, keys[8998:9001], group="window")
        await ends.put(HYBRID, keys[9000:9001], group="state")
        await reader.finds(HYBRID, keys, head, tail, ends)

    in_fleet(redis_7.url, scenario)


@pytest.mark.parametrize(("stored", "trips"), [(0, 1), (2048, 2)])
def test_round_trips_of_a_lookup_of_2048_keys(server, stored, trips):
    async def scenario(fleet):
        (source,), keys = await fleet.nodes(1), chain(2048)
        if stored:
            await source.put(MODEL, keys[:stored])
        await fleet.settle(source)
        relay = await fleet.enter_async_context(Relay(server.port))
        (reader,) = await fleet.nodes(1, url=relay.url, address="")
        counts = []
        for _ in range(5):  # a heartbeat may fall into one
            before = relay.round_trips
            assert await reader.locate(MODEL, keys) == [source.address][:stored]
            counts.append(relay.round_trips - before)
        assert min(counts) == trips

    in_fleet(server.url, scenario)
