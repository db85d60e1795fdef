"""The disk tier: a listener that writes blocks behind, and a source that restores them."""

from kvd.disk.blocks import MAX_DRIVES
from kvd.disk.disk import Disk, DiskStats, DriveStats, index_bytes
from kvd.disk.drive import DriveFailed, DriveRefused
from kvd.disk.format import MAX_DISK_SIZE

__all__ = [
    "MAX_DISK_SIZE",
    "MAX_DRIVES",
    "Disk",
    "DiskStats",
    "DriveFailed",
    "DriveRefused",
    "DriveStats",
    "index_bytes",
]
