"""Sixteen daemons on one directory, and what a thousand would ask of it."""

import asyncio
import signal
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

import kvd
from kvd.bench.directory_server import LocalDirectory, local_directory, wait_for
from kvd.bench.engines import fresh_keys
from kvd.bench.latency import small_cache
from kvd.bench.local_daemon import local_daemon
from kvd.bench.ports import free_address
from kvd.bench.report import Result
from kvd.bench.timing import medians, timed
from kvd.peer.directory.hints import Member, changes_of, read_hints
from kvd.peer.directory.script import BUCKET_BITS, WHOLE
from kvd.peer.directory.server import Server
from kvd.peer.directory.settings import DirectorySettings, endpoint_of

_DAEMONS = 16
_POOL_BLOCKS = 8192
_CHAIN = 2048
# Each daemon's traffic: four prompts a second, of which another node has the first quarter.
_PROMPTS, _PROMPT_BLOCKS, _SHARED_BLOCKS, _SECONDS = 4, 256, 64, 20
_FLEET_HINTS = 1000 * 250_000


class _Node:
    def __init__(self, stack: ExitStack, url: str) -> None:
        flags = {"pool_size": _POOL_BLOCKS * 4096, "peer_listen": free_address()}
        daemon = stack.enter_context(local_daemon(None, directory=url, **flags))
        self.client = stack.enter_context(kvd.connect(daemon.socket, timeout=60))
        self.model, self._cache = small_cache(self.client, _CHAIN)

    def put(self, keys: list[bytes]) -> list[bytes]:
        self._cache.put(keys, range(len(keys))).result()
        return keys

    def pull(self, keys: list[bytes], ticket: str | None = None) -> int:
        with self.client.pull(self.model, keys, ticket).result() as lease:
            return lease.count


def run() -> list[Result]:
    results = []
    for kind, primaries in (("one server", 1), ("cluster of 3", 3)):
        with local_directory(primaries) as directory, ExitStack() as stack:
            alone = _Node(stack, "")  # first, so that only one daemon compiles
            with ThreadPoolExecutor(4) as starter:
                nodes = list(starter.map(partial(_Node, stack), [directory.url] * _DAEMONS))
            found = [
                *_load(directory, nodes),
                *_delays(*nodes[:2]),
                *_without_directory(directory, nodes[0], alone),
            ]
        with local_directory(primaries) as directory:
            found += asyncio.run(_crowded(directory))
        results += [result._replace(name=f"{kind}: {result.name}") for result in found]
    return results


def _load(directory: LocalDirectory, nodes: list[_Node]) -> Iterator[Result]:
    """The pools are full, so each block that comes in pushes another out."""
    for _ in range(_POOL_BLOCKS // _CHAIN):
        latest = [node.put(fresh_keys(_CHAIN)) for node in nodes]
    for i, node in enumerate(nodes):
        wait_for(partial(node.pull, latest[i - 1][-1:]), "hints")
    time.sleep(3)
    before = directory.seconds()
    time.sleep(6)
    idle = (directory.seconds() - before) / 6

    before, started, hits = directory.seconds(), time.monotonic(), 0
    earlier = latest
    for turn in range(_SECONDS * _PROMPTS):
        fresh = [fresh_keys(_PROMPT_BLOCKS - _SHARED_BLOCKS) for _ in nodes]
        for i, node in enumerate(nodes):
            time.sleep(max(started + (turn + i / len(nodes)) / _PROMPTS - time.monotonic(), 0))
            shared = earlier[i - 1][-_SHARED_BLOCKS:] if turn else latest[i - 1][:_SHARED_BLOCKS]
            hits += node.pull(shared + fresh[i])
            node.put(fresh[i])
        earlier, latest = latest, fresh
    busy, took = (directory.seconds() - before) / _SECONDS, time.monotonic() - started
    yield Result("time that the traffic took", took, "as planned", _SECONDS, "s")
    offered = _SECONDS * _PROMPTS * _SHARED_BLOCKS * len(nodes)
    yield Result("blocks pulled from other nodes", hits, "those on offer", offered, "")
    yield Result("processor time for 16 daemons", 100 * busy, "when idle", 100 * idle, "%")
    scale = 1000 / len(nodes)
    yield Result("the same, scaled to 1,000", scale * busy, "when idle", scale * idle, "cores")


def _delays(source: _Node, reader: _Node) -> Iterator[Result]:
    def whole_pull(keys: list[bytes]) -> bool:
        return reader.pull(keys) == len(keys)

    hinted, ticketed, soon = [], [], []
    for _ in range(15):
        keys = source.put(fresh_keys(_CHAIN))
        with source.client.lease(source.model, keys) as lease:
            time.sleep(0.4)
            ticketed.append(timed(partial(reader.pull, keys, lease.ticket)))
        keys = source.put(fresh_keys(_CHAIN))
        time.sleep(0.4)
        hinted.append(timed(partial(wait_for, partial(whole_pull, keys), "hints")))
        source.put(fresh_keys(1))  # the next put comes just after a batch, and so waits longest
        keys = source.put(fresh_keys(1))
        soon.append(timed(partial(wait_for, partial(whole_pull, keys), "a hint")))
    hit, ticket, delay = (1e3 * statistics.median(times) for times in (hinted, ticketed, soon))
    yield Result("pull of 2,048 blocks of 4 KiB", hit, "with a ticket", ticket, "ms")
    yield Result("from a put to a hit on another node", delay, "a second", 1000, "ms")
    keys = fresh_keys(_CHAIN)
    took = medians(
        {
            "pull": lambda: reader.pull(keys),
            "lookup": lambda: reader.client.lookup(reader.model, keys),
        },
        200,
    )
    miss, lookup = took["pull"] * 1e3, took["lookup"] * 1e3
    yield Result("pull of 2,048 keys that nobody has", miss, "a local lookup", lookup, "ms")


def _without_directory(directory: LocalDirectory, node: _Node, alone: _Node) -> Iterator[Result]:
    """Puts that follow each other without a break. The mean counts what publishing takes."""

    def puts(target: _Node) -> None:
        for _ in range(50):
            target.put(fresh_keys(16))

    for state, number in (
        ("up", signal.SIGCONT),
        ("hung", signal.SIGSTOP),
        ("gone", signal.SIGKILL),
    ):
        for process in directory.processes:
            process.send_signal(number)
        rounds = [(timed(lambda: puts(node)), timed(lambda: puts(alone))) for _ in range(100)]
        with_it, without = np.mean(rounds, axis=0) / 50 * 1e6
        yield Result(f"put of 16 blocks, directory {state}", with_it, "with none", without, "us")


async def _crowded(directory: LocalDirectory) -> list[Result]:
    """Some of the buckets, as full as a thousand nodes make them, beside buckets of one hint."""
    server = await Server.connect(endpoint_of(DirectorySettings(directory=directory.url)))
    member, random = Member("127.0.0.1:1", 3600, 3600), np.random.default_rng(0)
    figures = []
    for share in (1, 512):
        for client in directory.clients:
            client.execute_command("FLUSHALL", "SYNC")
        batches = random.integers(1, 1 << 64, (_FLEET_HINTS // 512 // _CHAIN, _CHAIN), np.uint64)
        batches &= np.uint64(2**64 // share - 1)
        memory = directory.total("used_memory")
        seconds = []
        for some in (batches, batches[:50]):  # the second time, they are renewed
            before = directory.seconds()
            for names in some:
                await member.publish(server, changes_of(names, WHOLE, names, True), False)
        seconds.append(directory.seconds() - before)
        before = directory.seconds()
        for names in some:
            await read_hints(server, names, "")
        seconds.append(directory.seconds() - before)
        size = (directory.total("used_memory") - memory) / batches.size
        figures.append([size, *(1e6 * spent / some.size for spent in seconds)])
    await server.close()
    crowd = f"{_FLEET_HINTS / 2**BUCKET_BITS:.0f} to a bucket"
    kinds = (("memory of a hint", "B"), ("writing a hint", "us"), ("reading a hint", "us"))
    return [
        Result(f"{name}, {crowd}", crowded, "alone", alone, unit)
        for (name, unit), alone, crowded in zip(kinds, *figures, strict=True)
    ]
