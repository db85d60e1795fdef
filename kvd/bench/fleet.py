"""Replays a trace over four daemons with a directory: in turn, and routed by their events."""

import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import torch

import kvd
from kvd.bench import trace
from kvd.bench.directory_server import local_directory
from kvd.bench.local_daemon import local_daemon
from kvd.bench.ports import free_address
from kvd.bench.scrape import scrape
from kvd.geometry.limits import whole_number
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

_NODES = 4
_USUAL_POOL = 4096  # blocks on each node
_BLOCK = 4096  # bytes. Only the number of blocks matters.
# The directory's hints take up to 0.1 s. In a faster replay a conversation's next turn would
# overtake them, as no real one does.
_REQUESTS_A_SECOND = 200
# A node is passed over while it has had more than its share of the latest requests, by this much.
_LATEST, _SLACK = 64, 1.25
_PATIENCE = 60  # seconds


class Row(NamedTuple):
    """One replay, with pools of `blocks`. The next three are shares of the trace's blocks."""

    blocks: int
    routing: str
    hits: float
    local_hits: float
    pulled: float
    pulled_bytes: int
    busiest: float  # the largest share of the requests that one node got


class _Node:
    """An engine on an emptied daemon, and what a router knows of it."""

    def __init__(self, stack: ExitStack, socket: str, metrics: str, model: kvd.Model) -> None:
        self._metrics, self._model = metrics, model
        with closing(Connection(socket, _PATIENCE)) as connection:
            connection.call("Clear", pb.ClearRequest())
        self._pulled_before = self._pulled_ever()
        self._client = stack.enter_context(kvd.connect(socket, timeout=_PATIENCE))
        page = kvd.shared_empty((1, 1, _BLOCK), dtype=torch.uint8)
        self._cache = self._client.attach(model, [page], layout="BND")
        self._told: set[bytes] = set()
        self._changed = threading.Condition()
        watch = stack.enter_context(self._client.watch(model))
        threading.Thread(target=self._follow, args=(watch,)).start()

    def serve(self, keys: list[bytes]) -> tuple[int, int]:
        """Returns the hits, and how many of them were here before."""
        before = self._locate(keys)
        with self._client.pull(self._model, keys).result() as lease, suppress(kvd.PoolFull):
            self._cache.put(keys, [0] * len(keys)).result()
        # At the trace's own pace, a request's events would come before the next request.
        stored = list(itertools.compress(keys, self._locate(keys)))
        with self._changed:
            if not self._changed.wait_for(lambda: self._told.issuperset(stored), _PATIENCE):
                raise kvd.Unavailable("a daemon's events did not come; run on a quieter machine")
        return lease.count, sum(before[: lease.count])

    def prefix(self, keys: list[bytes]) -> int:
        """How many leading blocks the node has, by its events."""
        return sum(1 for _ in itertools.takewhile(self._told.__contains__, keys))

    def pulled_bytes(self) -> int:
        return self._pulled_ever() - self._pulled_before

    def _pulled_ever(self) -> int:
        return int(scrape(f"http://{self._metrics}", "kvd_transfer_bytes_total", {"op": "pull"}))

    def _locate(self, keys: list[bytes]) -> list[bool]:
        (held,) = self._client.locate(self._model, keys)["pool"].values()
        return held

    def _follow(self, watch: kvd.Watch) -> None:
        for event in watch:
            with self._changed:
                if event.kind == "stored":
                    self._told.update(event.keys)
                elif event.kind == "removed":
                    self._told.difference_update(event.keys)
                elif event.kind == "lost":
                    self._told.clear()
                self._changed.notify()


# Given the nodes, those that took the latest requests, and a request's keys.
_Routing = Callable[[list[_Node], deque[_Node], list[bytes]], _Node]


def _in_turn(nodes: list[_Node], latest: deque[_Node], keys: list[bytes]) -> _Node:
    return nodes[(nodes.index(latest[-1]) + 1) % len(nodes) if latest else 0]


def _by_events(nodes: list[_Node], latest: deque[_Node], keys: list[bytes]) -> _Node:
    """The longest prefix, and among equals the least load. All requests may share a beginning."""
    free = [node for node in nodes if latest.count(node) < _SLACK * _LATEST / len(nodes)]
    return max(free, key=lambda node: (node.prefix(keys), -latest.count(node)))


_ROUTINGS: dict[str, _Routing] = {"round-robin": _in_turn, "by events": _by_events}


def run(path: str, pools: Sequence[int] = ()) -> list[Row]:
    pools = [whole_number("a pool's size in blocks", n, 16, 1 << 20) for n in pools]
    requests = [[block.to_bytes(8, "little") for block in one] for one in trace.read(path)]
    return [row for pool in pools or [_USUAL_POOL] for row in _replays(requests, pool)]


def table(rows: Sequence[Row]) -> str:
    lines = ["blocks a node  routing        hits   local  pulled  pulled bytes  busiest node"]
    lines += [
        f"{row.blocks:>13,}  {row.routing:<11} {row.hits:>7.3f} {row.local_hits:>7.3f} "
        f"{row.pulled:>7.3f} {row.pulled_bytes:>13,} {row.busiest:>13.3f}"
        for row in rows
    ]
    return "\n".join(lines)


def _replays(requests: list[list[bytes]], pool: int) -> list[Row]:
    with local_directory() as directory, ExitStack() as stack:
        daemons = {}  # their metrics' addresses, by socket
        for _ in range(_NODES):
            daemon = local_daemon(
                pool_size=pool * _BLOCK,
                directory=directory.url,
                peer_listen=free_address(),
                metrics_listen=(metrics := free_address()),
            )
            daemons[stack.enter_context(daemon).socket] = metrics
        return [_replay(requests, daemons, pool, routing) for routing in _ROUTINGS]


def _replay(requests: list[list[bytes]], daemons: dict[str, str], pool: int, routing: str) -> Row:
    print(f"replaying {len(requests)} requests, {routing} ...", file=sys.stderr)
    # A model of its own, so that no hint of the replay before is followed.
    model = kvd.Model(
        routing, block_tokens=1, layers=1, kv_heads=1, head_dim=_BLOCK, dtype="uint8", planes=1
    )
    with ExitStack() as stack:
        nodes = [_Node(stack, socket, metrics, model) for socket, metrics in daemons.items()]
        latest: deque[_Node] = deque(maxlen=_LATEST)
        served, hits, local, due = dict.fromkeys(nodes, 0), 0, 0, 0.0
        for keys in requests:
            time.sleep(max(due - time.monotonic(), 0))
            due = time.monotonic() + 1 / _REQUESTS_A_SECOND
            node = _ROUTINGS[routing](nodes, latest, keys)
            latest.append(node)
            served[node] += 1
            found, here = node.serve(keys)
            hits, local = hits + found, local + here
        pulled = sum(node.pulled_bytes() for node in nodes)
    total, busiest = sum(map(len, requests)), max(served.values()) / len(requests)
    return Row(pool, routing, hits / total, local / total, pulled / _BLOCK / total, pulled, busiest)
