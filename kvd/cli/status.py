"""Show hits and misses, the tiers and their models, the workers, and other nodes."""

import argparse
import json
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from kvd.cli.calls import add_socket, call
from kvd.cli.tables import table
from kvd.system.units import format_size, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_socket(parser)
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(arguments: argparse.Namespace) -> int:
    status = call(arguments.socket, "Status")
    print(json.dumps(_as_json(status), indent=2) if arguments.json else _as_text(status))
    return 0


def _as_json(value: Any) -> Any:
    """A message as plain values. Protobuf's own JSON drops zeros, and quotes 64-bit numbers."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key: _as_json(value[key]) for key in sorted(value)}
    if hasattr(value, "DESCRIPTOR"):
        return {f.name: _as_json(getattr(value, f.name)) for f in value.DESCRIPTOR.fields}
    return [_as_json(item) for item in value]


def _as_text(status: Any) -> str:
    from kvd.cli import status_hits  # it loads protobuf, and `kvd --help` does without

    pool, uptime = status.pool, timedelta(seconds=int(status.uptime_seconds))
    sizes = [
        (state, getattr(pool, f"{state}_bytes"))
        for state in ("capacity", "stored", "reserved", "quarantined", "free", "leased")
    ]
    tables = [
        status_hits.tokens(status) if status.HasField("tokens") else "",
        *map(status_hits.model, status.described),
        _tiers(status),
        _tenants(status, status_hits.hit_rate),
        table(
            ("POOL", ">SIZE", ">SHARE"),
            [(name, format_size(n), f"{n / pool.capacity_bytes:.1%}") for name, n in sizes],
        ),
        _models("MODEL", status.models) or "no models",
        *(_disk(status) if status.drives else ()),
        table(
            ("WORKER PID", ">UID", "MODEL", "GROUP", "SHARD", "LAYOUT", "PATH", "TENANT"),
            [
                (w.pid or "-", w.uid, w.model, w.group, _shard(w.shard), w.layout, w.path, w.tenant)
                for w in status.workers
            ],
        )
        or "no workers",
        table(
            ("LEASED MODEL", ">LEASES", ">BLOCKS", "TENANT"),
            [(s.model, f"{s.count:,}", f"{s.blocks:,}", s.tenant) for s in status.leases],
        )
        or "no leases",
        _peers(status.peers),
        _others(status) if status.HasField("peers") else "",
    ]
    title = f"kvd {plain(status.version)}, up {uptime}, {pool.blocks:,} blocks"
    return "\n\n".join([title, *filter(None, tables)])


def _models(title: str, stored: Any) -> str:
    models = sorted(stored, key=lambda one: (-one.bytes, one.model))
    names = {(m.tenant, m.model, m.group) for m in models}
    # Without the block size, two rows could look alike.
    sized = any(m.title for m in models) or len(names) < len(models)
    rows = []
    for m in models:
        size = m.block_tokens if sized and m.block_tokens else ""
        amounts = f"{m.blocks:,}", format_size(m.bytes)
        rows.append((m.title, m.model, size, m.group, *amounts, m.tenant))
    return table(("NAME", title, ">BLOCK SIZE", "GROUP", ">BLOCKS", ">SIZE", "TENANT"), rows)


def _tiers(status: Any) -> str:
    rows = []
    for one in status.tiers:
        retained = format_size(one.retained_bytes) if one.retained_bytes else ""
        rows.append((one.tier, *map(format_size, (one.capacity_bytes, one.stored_bytes)), retained))
    return table(("TIER", ">CAPACITY", ">STORED", ">RETAINED"), rows)


def _tenants(status: Any, hit_rate: Callable[[Any], str]) -> str:
    rows = []
    for one in status.tenants:
        sizes = map(format_size, (one.share_bytes, one.stored_bytes))
        on_disk = format_size(one.disk_bytes) if status.drives else ""
        rate = hit_rate(status.tenant_tokens[one.name])
        socket = one.socket or (one.name and "(no longer in the settings)")
        rows.append((one.name or "(operator)", *sizes, on_disk, one.workers, rate, socket))
    titles = "TENANT", ">SHARE", ">STORED", ">ON DISK", ">WORKERS", ">HIT RATE", "SOCKET"
    return table(titles, rows)


def _peers(peers: Any) -> str:
    """The nodes that this one has pulled from, or has tried to."""
    rows = []
    for name in sorted({*peers.pulled_bytes, *peers.unhealthy}):
        state = "does not answer" if name in peers.unhealthy else ""
        rows.append((name, format_size(peers.pulled_bytes.get(name, 0)), state))
    return table(("PEER", ">PULLED", "STATE"), rows)


def _others(status: Any) -> str:
    peers = status.peers
    lines = [
        f"watchers: {status.watchers:,}",
        f"retentions: {status.retentions:,}",
        f"peer port: {peers.address or 'off'}",
        f"directory: {peers.directory}",
    ]
    return "\n".join(map(plain, lines))


def _disk(status: Any) -> list[str]:
    usual = "loading" if status.disk_loading else "ok"
    drives = [
        (d.path, format_size(d.capacity_bytes), format_size(d.used_bytes), d.problem or usual)
        for d in status.drives
    ]
    return [
        table(("DRIVE", ">CAPACITY", ">USED", "STATE"), drives),
        _models("MODEL ON DISK", status.disk_models) or "no models on disk",
    ]


def _shard(message: Any) -> str:
    from kvd.protocol.wire import shard_from

    shard = shard_from(message)
    splits = {"tp": shard.tp, "dcp": shard.dcp, "pcp": shard.pcp}
    parts = [f"{name} {rank}/{size}" for name, (rank, size) in splits.items() if size > 1]
    if shard.layers:
        parts.append(f"layers {min(shard.layers)}-{max(shard.layers)}")
    return ", ".join(parts) or "whole"
