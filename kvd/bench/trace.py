"""Replays a trace of requests through a daemon, to show the hit rate that a pool's size buys."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import webencodings

import kvd
from kvd.bench.local_daemon import local_daemon
from kvd.bench.trace_baselines import Trace, lru_hits, optimal_hits
from kvd.errors import InvalidRequest, PoolFull
from kvd.geometry.limits import MAX_KEYS, whole_number
from kvd.store import GRANULE

# Only the number of blocks matters, so each is as small as a slot can be.
_MIN_POOL, _MAX_POOL = (64 << 10) // GRANULE, 1 << 22
_FORMAT = 'each line is one request, such as {"hash_ids": [0, 1, 2]}'


class Row(NamedTuple):
    """The share of the trace's blocks that hit, in a pool of `blocks`."""

    blocks: int
    kvd: float
    lru: float
    optimum: float


def run(path: str, pools: Sequence[int] = ()) -> list[Row]:
    """Without `pools`, five sizes double up to at most half of the trace's distinct blocks."""
    pools = [whole_number("a pool's size in blocks", n, 1, _MAX_POOL) for n in pools]
    trace = read(path)
    total, rows = sum(map(len, trace)), []
    for pool in pools or _sizes(trace):
        print(f"replaying {len(trace)} requests in a pool of {pool} blocks ...", file=sys.stderr)
        hits = (replay(trace, pool), lru_hits(trace, pool), optimal_hits(trace, pool))
        rows.append(Row(pool, *(count / total for count in hits)))
    return rows


def table(rows: Sequence[Row]) -> str:
    lines = [f"{'pool, in blocks':>15} {'kvd':>7} {'LRU':>7} {'optimum':>8} {'kvd / LRU':>10}"]
    for row in rows:
        ratio = f"{row.kvd / row.lru:.2f}x" if row.lru else "-"
        lines.append(
            f"{row.blocks:>15,} {row.kvd:>7.3f} {row.lru:>7.3f} {row.optimum:>8.3f} {ratio:>10}"
        )
    return "\n".join(lines)


def read(path: str) -> Trace:
    """The requests of a JSON Lines file, with their blocks numbered from 0."""
    numbers: dict[int | str, int] = {}
    trace = []
    try:
        text, _ = webencodings.decode(Path(path).read_bytes(), "utf-8", errors="strict")
    except OSError as error:
        raise InvalidRequest(f"cannot read the trace {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidRequest(f"{path} is not text; unpack it, or save it as UTF-8") from None
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            ids = _ids_in(line, f"{path}, line {number},")
            trace.append([numbers.setdefault(one, len(numbers)) for one in ids])
    if not numbers:
        raise InvalidRequest(f"{path} names no blocks; {_FORMAT}")
    return trace


def replay(trace: Trace, pool: int) -> int:
    """The blocks that hit in a new daemon, when each request looks its prompt up and puts it."""
    size = GRANULE * -(-_MIN_POOL // pool)
    model = kvd.Model(
        "trace", block_tokens=1, layers=1, kv_heads=1, head_dim=size, dtype="uint8", planes=1
    )
    page = kvd.shared_empty((1, 1, size), dtype=torch.uint8)
    hits = 0
    with (
        local_daemon(pool_size=pool * size) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        cache = client.attach(model, [page], layout="BND")
        for request in trace:
            keys = [block.to_bytes(8, "little") for block in request]
            hits += client.lookup(model, keys)
            with suppress(PoolFull):  # a prompt longer than the pool keeps its beginning
                cache.put(keys, [0] * len(keys)).result()
    return hits


def _ids_in(line: str, where: str) -> list[int | str]:
    try:
        request = json.loads(line)
    except (ValueError, RecursionError):
        raise InvalidRequest(f"{where} is not JSON; {_FORMAT}") from None
    ids = request.get("hash_ids") if isinstance(request, dict) else None
    if not isinstance(ids, list) or not all(type(one) in (int, str) for one in ids):
        raise InvalidRequest(f"{where} has no hash_ids list of whole numbers or strings; {_FORMAT}")
    if len(ids) > MAX_KEYS:
        raise InvalidRequest(f"{where} has {len(ids)} blocks; give at most {MAX_KEYS} a request")
    return ids


def _sizes(trace: Trace) -> list[int]:
    distinct = 1 + max(max(request, default=0) for request in trace)
    largest = min(1 << max(distinct // 2, 1).bit_length() - 1, _MAX_POOL)
    return [largest >> halvings for halvings in range(4, -1, -1) if largest >> halvings]
