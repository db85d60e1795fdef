"""Replays a trace of requests through a daemon, to show the hit rate that a pool or a disk buys."""

import json
import re
import sys
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import webencodings

import kvd
from kvd.bench.local_daemon import disk_folder, local_daemon
from kvd.bench.trace_baselines import Trace, lru_hits, optimal_hits, s3_fifo_hits, slru_hits
from kvd.disk.format import MAX_DISK_SIZE, PAGE, sizes_for
from kvd.errors import InvalidRequest, PoolFull
from kvd.geometry.limits import MAX_KEYS, whole_number
from kvd.store import GRANULE

# Only the number of blocks matters, so each is as small as a slot can be.
_MIN_POOL, _MAX_POOL = (64 << 10) // GRANULE, 1 << 22
_MIN_DISK, _MIN_DISK_SIZE = 16, 1 << 20
_FORMAT = 'each line is one request, such as {"hash_ids": [0, 1, 2]}'


class Row(NamedTuple):
    """The share of the trace's blocks that hit, in a pool of `blocks`."""

    blocks: int
    kvd: float
    lru: float
    optimum: float
    slru: float = 0.0
    s3_fifo: float = 0.0

    @property
    def best_rival(self) -> float:
        return max(self.lru, self.slru, self.s3_fifo)


class DiskRow(NamedTuple):
    """The share that hit with a pool and a disk, with that pool alone, and with one of both."""

    blocks: int
    disk_blocks: int
    kvd: float
    without_disk: float
    one_pool: float


def run(path: str, pools: Sequence[int] = (), plain_puts: bool = False) -> list[Row]:
    """Without `pools`, five sizes double up to at most half of the trace's distinct blocks."""
    pools = checked(pools)
    trace = read(path)
    return [compare(trace, pool, plain_puts) for pool in pools or _sizes(trace)]


def compare(trace: Trace, pool: int, plain_puts: bool = False) -> Row:
    print(f"replaying {len(trace)} requests in a pool of {pool} blocks ...", file=sys.stderr)
    total, own = sum(map(len, trace)), partial(replay, plain_puts=plain_puts)
    policies = own, lru_hits, optimal_hits, slru_hits, s3_fifo_hits
    return Row(pool, *(hits(trace, pool) / total for hits in policies))


def table(rows: Sequence[Row]) -> str:
    lines = ["pool, in blocks     kvd     LRU    SLRU  S3-FIFO  optimum  kvd / LRU  kvd / best"]
    for row in rows:
        ratios = [f"{row.kvd / one:.2f}x" if one else "-" for one in (row.lru, row.best_rival)]
        lines.append(
            f"{row.blocks:>15,} {row.kvd:>7.3f} {row.lru:>7.3f} {row.slru:>7.3f} "
            f"{row.s3_fifo:>8.3f} {row.optimum:>8.3f} {ratios[0]:>10} {ratios[1]:>11}"
        )
    return "\n".join(lines)


def run_with_disk(path: str, pools: Sequence[int], disk: int, drive: str) -> list[DiskRow]:
    """Without `pools`, the pool is a sixteenth of the disk."""
    disk = whole_number("a disk's size in blocks", disk, _MIN_DISK, _MAX_POOL)
    pools = checked(pools)
    trace = read(path)
    total, rows = sum(map(len, trace)), []
    for pool in pools or [-(-disk // 16)]:
        print(f"replaying {len(trace)} requests with {pool} + {disk} blocks ...", file=sys.stderr)
        with disk_folder(drive) as folder:
            tiers = replay(trace, pool, disk, Path(folder))
        hits = (tiers, replay(trace, pool), replay(trace, pool + disk))
        rows.append(DiskRow(pool, disk, *(count / total for count in hits)))
    return rows


def disk_table(rows: Sequence[DiskRow]) -> str:
    lines = ["pool, in blocks       disk     kvd  no disk  one pool of both  kvd / one pool"]
    for row in rows:
        ratio = f"{row.kvd / row.one_pool:.2f}x" if row.one_pool else "-"
        lines.append(
            f"{row.blocks:>15,} {row.disk_blocks:>10,} {row.kvd:>7.3f} {row.without_disk:>8.3f} "
            f"{row.one_pool:>17.3f} {ratio:>15}"
        )
    return "\n".join(lines)


def checked(pools: Sequence[int]) -> list[int]:
    return [whole_number("a pool's size in blocks", n, 1, _MAX_POOL) for n in pools]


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
    if "\0" in text:
        raise InvalidRequest(
            f"{path} has zero bytes, as UTF-16 or an archive does; unpack it, or save it as UTF-8"
        )
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        # Each of several files that were joined may begin with a byte order mark.
        if line := line.lstrip("\ufeff").strip():
            ids = _ids_in(line, f"{path}, line {number},")
            trace.append([numbers.setdefault(one, len(numbers)) for one in ids])
    if not numbers:
        raise InvalidRequest(f"{path} names no blocks; {_FORMAT}")
    return trace


def replay(
    trace: Trace, pool: int, disk: int = 0, folder: Path | None = None, plain_puts: bool = False
) -> int:
    """The blocks that hit in a new daemon, when each request looks its prompt up and puts it.

    Unless they are `plain_puts`, the pool may decline them, as it may the connectors' saves.
    With a disk it pulls the prompt. Requests come at once here, so the drive gets time to catch up.
    """
    size = GRANULE * -(-_MIN_POOL // pool)
    flags: dict[str, object] = {}
    if disk:
        pages = -(-max(size * disk, _MIN_DISK_SIZE) // (disk * PAGE))
        size, flags = pages * PAGE, {"disk_path": folder, "disk_write_limit": "off"}
        # Beside real blocks the index is next to nothing, so here it comes on top.
        sizes = range(MAX_DISK_SIZE)
        flags["disk_size"] = bisect_left(sizes, disk * pages, key=lambda n: sizes_for(n).pages)
    model = kvd.Model(
        "trace", block_tokens=1, layers=1, kv_heads=1, head_dim=size, dtype="uint8", planes=1
    )
    page = kvd.shared_empty((1, 1, size), dtype=torch.uint8)
    hits = 0
    with (
        local_daemon(None, pool_size=pool * size, **flags) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        cache = client.attach(model, [page], layout="BND")
        daemon.wait_for_disk()
        for request in trace:
            keys = [block.to_bytes(8, "little") for block in request]
            if disk:
                with client.pull(model, keys).result() as lease:
                    hits += lease.count
            else:
                hits += client.lookup(model, keys)
            with suppress(PoolFull):  # a prompt longer than the pool keeps its beginning
                cache.put(keys, [0] * len(keys), may_decline=not plain_puts).result()
            if disk:
                daemon.flush()
    return hits


def _ids_in(line: str, where: str) -> list[int | str]:
    if line == "{":
        raise InvalidRequest(f"{where} begins indented JSON; convert it with `jq -c .`")
    if re.match(r"\[\s*(\{|$)", line):
        raise InvalidRequest(f"{where} begins a JSON array; convert it with `jq -c '.[]'`")
    try:
        request = json.loads(line)
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", "") == "Extra data" and line.startswith("{"):
            raise InvalidRequest(
                f"{where} goes on after its request, as if files were joined without a line "
                f"break; {_FORMAT}"
            ) from None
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
