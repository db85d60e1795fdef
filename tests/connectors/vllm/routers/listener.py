"""Listens to an engine's KV events as a strict router would, and asks its daemon for the truth."""

import itertools
from typing import NamedTuple

import msgspec
import torch

import kvd
from tests.connectors.routers import MEDIA, Index
from tests.daemons import wait_until

EVENTS = {"enable_kv_cache_events": True, "publisher": "null"}
_floods = itertools.count()


class Prompt(NamedTuple):
    """A request's tokens, and the keys that it had."""

    tokens: list
    keys: list
    salt: str | None = None
    lora: str | None = None


class Router(Index):
    """Takes events as they are on the wire. The engine's own say what each hash stands for."""

    def __init__(self):
        super().__init__()
        self.events = []  # kvd's
        self.own = {}  # by group and hash

    def take(self, event):
        if event["type"] == "AllBlocksCleared":
            assert not any(self.held.values()), "routers differ in what this clears"
        elif event["medium"] not in MEDIA:
            if event["type"] == "BlockStored" and _is_dense(event):
                self.own |= _blocks(event)
        else:
            assert not event.keys() & {"ownership", "locality"}
            self.events.append(event)
            if event["type"] == "BlockRemoved":
                self.remove(event["medium"], event["block_hashes"])
                return
            assert _is_dense(event)
            blocks = _blocks(event)
            assert blocks == {name: self.own.get(name, blocks[name]) for name in blocks}
            contents = [content for _, content, _ in blocks.values()]
            self.store(event["medium"], event["parent_block_hash"], event["block_hashes"], contents)

    def query(self, prompt, size):
        """The tokens in CPU, and those with STORAGE."""
        contents = []
        for start in range(0, len(prompt.tokens) - size + 1, size):
            extra = [key for key in (prompt.lora, not start and prompt.salt) if key]
            contents.append((tuple(prompt.tokens[start : start + size]), prompt.lora, tuple(extra)))
        return tuple(count * size for count in self.match(contents))


def _is_dense(event):
    return len(event["token_ids"]) == len(event["block_hashes"]) * event["block_size"]


def _blocks(event):
    size, hashes, blocks = event["block_size"], event["block_hashes"], {}
    parents = [event["parent_block_hash"], *hashes]
    ahead = event.get("lookahead_token_ids") or [None] * len(hashes)
    for index, name in enumerate(hashes):
        tokens = tuple(event["token_ids"][index * size : (index + 1) * size])
        content = tokens, event["lora_name"], tuple(event["extra_keys"][index] or ())
        rest = event["kv_cache_spec_kind"], event["lora_id"], ahead[index]
        blocks[event["group_idx"], name] = parents[index], content, rest
    return blocks


def half(driver):
    """The scheduler's half of the engine's connector."""
    connector = driver.scheduler.connector
    return getattr(connector, "_connectors", [connector])[0]._scheduler


def _listen(driver):
    """Keeps the batches that the engine publishes, and the chain of its last request."""
    publisher, own, driver.batches = driver.scheduler.kv_event_publisher, half(driver), []
    publish, finish = publisher.publish, own.finish

    def keep_batch(batch):
        driver.batches.append(msgspec.msgpack.encode(batch))
        publish(batch)

    def keep_keys(request):
        size, state = own.keys._model.block_tokens, own.requests[request.request_id]
        chain = getattr(state, "chain", None)
        driver.keys = chain.keys((request.num_tokens - 1) // size * size) if chain else []
        return finish(request)

    publisher.publish, own.finish = keep_batch, keep_keys
    return own.keys._model


def _drain(driver):
    getattr(driver, "server", driver).settle()
    batches, driver.batches = driver.batches, []
    return batches


class Listener:
    """An engine with pages of `page` tokens, its daemon, and a router's view of it."""

    def __init__(self, engine, daemon, page):
        self.engine, self.daemon, self.page = engine, daemon, page
        self.router, self.model = Router(), engine.call(_listen)

    def step(self):
        """Lets the engine step for as long as it wants to, as a server does."""
        for batch in self.engine.call(_drain):
            for event in msgspec.msgpack.decode(batch)[1]:
                self.router.take(event)

    def last(self, tokens, salt=None, lora=None):
        """The request that ended last."""
        return Prompt(tokens, self.engine.call(lambda driver: driver.keys), salt, lora)

    def view(self, prompt):
        self.step()
        return self.router.query(prompt, self.page)

    def lookup(self, prompt):
        with kvd.connect(self.daemon.socket, timeout=60) as client:
            return client.lookup(self.model, prompt.keys) * self.model.block_tokens

    def pull(self, prompt):
        with kvd.connect(self.daemon.socket, timeout=60) as client:
            lease = client.pull(self.model, prompt.keys).result()
            lease.release()
            return lease.count * self.model.block_tokens

    def remove(self, keys):
        with kvd.connect(self.daemon.socket, timeout=60) as client:
            client.remove(self.model, keys)

    def agrees(self, prompt, tokens):
        """Waits until the router has so many of its tokens in CPU, and checks that by a lookup."""
        wait_until(lambda: self.view(prompt)[0] == tokens, f"{tokens} tokens in CPU")
        assert self.lookup(prompt) == tokens


def flood(daemon, spare=0):
    """One put that takes all of the pool but `spare` bytes, so that the rest is evicted."""
    model = kvd.Model("flood", block_tokens=64, layers=1, kv_heads=4, head_dim=64, dtype="float32")
    pages = kvd.shared_empty((2, 1, 64, 4, 64), dtype=torch.float32)
    count = (daemon.status().pool.capacity_bytes - spare) // pages.nbytes
    keys = model.keys(range(64 * count), salt=b"%d" % next(_floods))
    with kvd.connect(daemon.socket, timeout=60) as client:
        cache = client.attach(model, [pages], layout="KBNHD")
        # It finds no room while a lease or a write to the disk holds a block.
        wait_until(lambda: not cache.put(keys, [0] * count).exception(), "room for the flood")
