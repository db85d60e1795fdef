"""Direct I/O on the files of one drive, with checksums, deadlines and health. Knows no format."""

from kvd.disk.drive.batch import aligned, checksum, checksums
from kvd.disk.drive.drive import Drive
from kvd.disk.drive.errors import DriveFailed, DriveRefused
from kvd.disk.drive.file import File
from kvd.disk.drive.kernel import ALIGN

__all__ = [
    "ALIGN",
    "Drive",
    "DriveFailed",
    "DriveRefused",
    "File",
    "aligned",
    "checksum",
    "checksums",
]
