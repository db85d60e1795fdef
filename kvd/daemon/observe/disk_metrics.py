"""The disk's metrics, as they are at one scrape."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvd.disk import Disk
from kvd.system.units import plain

_MAX_LABEL = 4096


def disk_metrics(disk: Disk) -> Iterator[Metric]:
    stats = disk.stats()
    drives = stats.drives
    for name, text, value in (
        ("capacity_bytes", "Room for blocks, on all drives.", sum(d.capacity for d in drives)),
        ("used_bytes", "Bytes that blocks take, on all drives.", sum(d.used for d in drives)),
        ("blocks", "Blocks on disk.", stats.blocks),
        ("backlog_blocks", "Blocks that wait to be written.", stats.backlog_blocks),
        ("loading", "1 while a drive's index is being read.", disk.loading),
    ):
        yield GaugeMetricFamily(f"kvd_disk_{name}", text, value)
    for name, text, value in (
        ("corrupt_blocks", "Blocks that were found damaged, and dropped.", stats.corrupt_blocks),
        ("evictions", "Blocks that made room.", stats.evicted_blocks),
        ("expired_blocks", "Blocks that reached disk_max_age.", stats.expired_blocks),
        ("skipped_blocks", "Blocks that left the pool unwritten.", stats.skipped_blocks),
    ):
        yield CounterMetricFamily(f"kvd_disk_{name}", text, value)
    for kind, name, text, values in (
        (GaugeMetricFamily, "drive_up", "0 after a fault.", [not d.problem for d in drives]),
        (
            GaugeMetricFamily,
            "write_budget_bytes",
            "What disk_write_limit allows to be written now.",
            [d.write_budget for d in drives],
        ),
        (CounterMetricFamily, "faults", "Times that it failed.", [d.faults for d in drives]),
        (CounterMetricFamily, "read_bytes", "Bytes read.", [d.read_bytes for d in drives]),
        (CounterMetricFamily, "written_bytes", "Bytes written.", [d.written_bytes for d in drives]),
    ):
        family = kind(f"kvd_disk_{name}", text, labels=["drive"])
        for drive, figure in zip(drives, values, strict=True):
            family.add_metric([plain(drive.path, _MAX_LABEL)], figure)
        yield family
