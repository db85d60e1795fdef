"""Show the pool, the disk, the models in them, the workers and the leases."""

import argparse
import json
import unicodedata
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from kvd.cli.calls import add_socket, call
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
    if hasattr(value, "DESCRIPTOR"):
        return {f.name: _as_json(getattr(value, f.name)) for f in value.DESCRIPTOR.fields}
    return [_as_json(item) for item in value]


def _as_text(status: Any) -> str:
    pool, uptime = status.pool, timedelta(seconds=int(status.uptime_seconds))
    sizes = [
        (state, getattr(pool, f"{state}_bytes"))
        for state in ("capacity", "stored", "reserved", "quarantined", "free", "leased")
    ]
    tables = [
        _table(
            ("POOL", ">SIZE", ">SHARE"),
            [(name, format_size(n), f"{n / pool.capacity_bytes:.1%}") for name, n in sizes],
        ),
        _models("MODEL", status.models) or "no models",
        *(_disk(status) if status.drives else ()),
        _table(
            ("WORKER PID", ">UID", "MODEL", "GROUP", "SHARD", "LAYOUT", "PATH"),
            [
                (w.pid or "-", w.uid, w.model, w.group, _shard(w.shard), w.layout, w.path)
                for w in status.workers
            ],
        )
        or "no workers",
        _table(
            ("LEASED MODEL", ">LEASES", ">BLOCKS"),
            [(held.model, f"{held.count:,}", f"{held.blocks:,}") for held in status.leases],
        )
        or "no leases",
    ]
    title = f"kvd {plain(status.version)}, up {uptime}, {pool.blocks:,} blocks"
    return "\n\n".join([title, *tables])


def _models(title: str, stored: Any) -> str:
    models = sorted(stored, key=lambda one: (-one.bytes, one.model))
    return _table(
        (title, "GROUP", ">BLOCKS", ">SIZE"),
        [(m.model, m.group, f"{m.blocks:,}", format_size(m.bytes)) for m in models],
    )


def _disk(status: Any) -> list[str]:
    usual = "loading" if status.disk_loading else "ok"
    drives = [
        (d.path, format_size(d.capacity_bytes), format_size(d.used_bytes), d.problem or usual)
        for d in status.drives
    ]
    return [
        _table(("DRIVE", ">CAPACITY", ">USED", "STATE"), drives),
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


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, or nothing if there are no rows. A title with > first is right-aligned."""
    if not rows:
        return ""
    cells = [[title.lstrip(">") for title in titles], *([plain(str(c)) for c in r] for r in rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = []
        for title, width, cell in zip(titles, widths, row, strict=True):
            gap = " " * (width - _width(cell))
            padded.append(gap + cell if title.startswith(">") else cell + gap)
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    """The width in terminal cells."""
    letters = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in letters)
