"""Which nodes a lookup gives, against real servers."""

import itertools
import random

import pytest

import kvd
from tests.peer.directory.nodes import WHOLE, chain, in_fleet, small_model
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


async def put_resume_point(node, keys, count, shard=WHOLE):
    await node.put(HYBRID, keys[count - 3 : count], shard, "window")
    await node.put(HYBRID, keys[count - 1 : count], shard, "state")


@pytest.mark.parametrize("rest", ["lost", "lost, and the half is the reader's", "on other stages"])
def test_half_a_resume_point_hides_no_earlier_one(backend, rest):
    async def scenario(fleet):
        reader, half, first, second, *crowd = await fleet.nodes(8)
        keys, stages = chain(40), [kvd.Shard(layers=range(4)), kvd.Shard(layers=range(4, 8))]
        for count, node in enumerate(crowd, 1):  # enough to take the places of the spares
            await node.put(HYBRID, keys, group="full")
            await put_resume_point(node, keys, 3 * count)
        await put_resume_point(reader if "reader" in rest else half, keys, 40, stages[0])
        if "stages" in rest:
            await put_resume_point(first, keys, 20, stages[0])
            await put_resume_point(second, keys, 20, stages[1])
        else:
            await put_resume_point(first, keys, 20)
        await put_resume_point(half, keys, 30, stages[0])
        await fleet.settle(half, first, second, *crowd)

        answer = await reader.locate(HYBRID, keys)
        assert first.address in answer and (second.address in answer) == ("stages" in rest)
        assert any(node.address in answer for node in crowd)

    in_fleet(backend.url, scenario)


def test_the_resume_point_before_the_last_is_asked_for_too(backend):
    """The last one's hint may be stale, and then no part of its blocks gives a shorter hit."""

    async def scenario(fleet):
        reader, last, earlier, earliest, *crowd = await fleet.nodes(8)
        keys = chain(40)
        for node in crowd:
            await node.put(HYBRID, keys, group="full")
        for node, count in (last, 40), (earlier, 20), (earliest, 10):
            await put_resume_point(node, keys, count)
        await fleet.settle(last, earlier, earliest, *crowd)
        assert {last.address, earlier.address} <= set(await reader.locate(HYBRID, keys))

    in_fleet(backend.url, scenario)


def test_a_prefix_on_too_many_nodes_ends_at_a_resume_point(valkey_cluster):
    async def scenario(fleet):
        reader, near, far, farther, *holders = await fleet.nodes(24, blocks=64)
        keys = chain(80, "scattered")
        for number, node in enumerate(holders):
            await node.put(HYBRID, keys[4 * number : 4 * number + 4], group="full")
        for node, count in (near, 60), (far, 72), (farther, 80):
            await put_resume_point(node, keys, count)
        await fleet.settle(near, far, farther, *holders)
        assert set(await reader.locate(HYBRID, keys)) == {n.address for n in (near, *holders[:15])}

    in_fleet(valkey_cluster.url, scenario)


def test_a_resume_point_far_before_the_end_of_a_long_prefix_is_found(valkey_cluster):
    async def scenario(fleet):
        full, point, reader = await fleet.nodes(3, blocks=8192)
        keys = chain(4000, "early")
        await full.put(HYBRID, keys, group="full")
        await put_resume_point(point, keys, 1271)  # its window lies across two reads
        await fleet.settle(full, point)
        assert set(await reader.locate(HYBRID, keys)) == {full.address, point.address}

    in_fleet(valkey_cluster.url, scenario)


def test_a_window_too_long_to_read_in_full_is_sampled(valkey_cluster, monkeypatch):
    monkeypatch.setattr("kvd.peer.directory.search._MOST", 100)

    async def scenario(fleet):
        source, reader = await fleet.nodes(2)
        model, keys = small_model("long window", only={"window": 4 * 150}), chain(400)
        await source.put(model, keys[200:350])
        await fleet.settle(source)
        assert await reader.locate(model, keys) == [source.address]

    in_fleet(valkey_cluster.url, scenario)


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
