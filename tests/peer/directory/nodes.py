"""Stores and their directories in the test's own process: many nodes, at no cost in start-up."""

import asyncio
import contextlib
import itertools
import time

import kvd
from kvd.geometry.model import space_of
from kvd.geometry.piece import frames_of
from kvd.geometry.shard import want_of, wants_of
from kvd.peer.directory.service import Directory
from kvd.peer.directory.settings import DirectorySettings
from kvd.store import Pool, Store, Writers, pack_keys

SHAPE = {"layers": 8, "kv_heads": 2, "head_dim": 1, "dtype": "uint8"}  # a block takes 2 KiB
WHOLE = kvd.Shard()
_ports = itertools.count(1000)


def small_model(name, **groups):
    """Keywords are groups, each with the keywords in which it differs."""
    specs = {group: kvd.Group(**SHAPE | more) for group, more in groups.items()}
    return kvd.Model(name, block_tokens=4, **({"groups": specs} if groups else SHAPE))


def chain(count, label="key"):
    return [f"{label}-{i}".encode() for i in range(count)]


async def until(condition, what="the condition"):
    """Returns the first true value that `condition` gives, awaited if need be."""
    deadline = time.monotonic() + 60
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        await asyncio.sleep(0.01)


class Node:
    """Nothing ever connects to its address."""

    def __init__(self, url, *, blocks=4096, store=None, address=None, **settings):
        self.store = store or Store(Pool(blocks * 2048))
        self.address = f"127.0.0.1:{next(_ports)}" if address is None else address
        settings = {f"directory_{k}": v for k, v in ({"timeout": 30.0} | settings).items()}
        self.directory = Directory(
            DirectorySettings(directory=url, **settings), self.store, self.address
        )

    async def put(self, model, keys, shard=WHOLE, group=None):
        space = space_of(model, group)
        region = want_of(space, shard).region
        parts = [(frame, frame.region.layers) for frame in frames_of(space, region, "HND", None)]
        async with Writers(self.store).write(space, pack_keys(keys), [region]) as write:
            write.commit(await write.reserve(0, len(keys), parts, model.block_tokens))
            assert write.count == len(keys)

    async def locate(self, model, keys, shards=()):
        store, wants, keys = self.store, wants_of(model, shards), pack_keys(keys)
        rows = {space: store.find(space, keys) for space in wants}
        complete = {space: store.whole(space, rows[space], wants[space]) for space in wants}
        return await self.directory.locate(keys, complete, {s: store.begun(rows[s]) for s in wants})

    async def finds(self, model, keys, *nodes):
        """Wait until a lookup gives just these nodes."""

        async def found():
            return set(await self.locate(model, keys)) == {node.address for node in nodes}

        await until(found, f"a lookup to give {[node.address for node in nodes]}")

    async def finds_each(self, model, keys, node):
        """The same for about twenty of the keys, one by one: a chain's head would hide the rest."""
        for key in keys[:: -(len(keys) // 20 + 1)]:
            await self.finds(model, [key], node)

    async def die(self):
        """Fall silent, with no goodbye."""
        self.directory._publishers = []
        await self.directory.stop()


class Fleet(contextlib.AsyncExitStack):
    def __init__(self, url):
        super().__init__()
        self.url = url
        self._witness = None

    async def node(self, **keywords):
        node = Node(keywords.pop("url", self.url), **keywords)
        self.push_async_callback(node.directory.stop)
        await node.directory.start()
        return node

    async def nodes(self, count, **keywords):
        """Nodes that have reached the directory."""
        nodes = [await self.node(**keywords) for _ in range(count)]
        await until(lambda: all(node.directory._up for node in nodes), "the nodes to connect")
        return nodes

    async def settle(self, *nodes):
        """Wait until the directory has all that these nodes have put."""
        for node in nodes:
            (publisher,) = node.directory._publishers
            await until(lambda p=publisher: not p.backlog, "the backlog to clear")
        # Batches go one at a time, so whatever was taken before this block arrives no later.
        model, keys = small_model("witness"), {n: chain(1, next(_ports)) for n in nodes}
        self._witness = self._witness or await self.node(address="")
        for node in nodes:
            await node.put(model, keys[node])
        for node in nodes:
            await self._witness.finds(model, keys[node], node)


def in_fleet(url, scenario):
    async def run():
        async with Fleet(url) as fleet:
            await scenario(fleet)

    asyncio.run(run())
