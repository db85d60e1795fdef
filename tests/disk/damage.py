"""What bad hardware and careless people do to a file."""

import os

PAGE = 4096


def flip_bit(path, offset):
    overwrite(path, offset, bytes([read(path, offset, 1)[0] ^ 0x10]))


def tear(path, offset):
    """One sector never arrived."""
    overwrite(path, offset // 512 * 512, bytes(512))


def misplace(path, offset, source, size=PAGE):
    """What belongs at `source` landed at `offset` too."""
    overwrite(path, offset, read(path, source, size))


def read(path, offset, size):
    with open(path, "rb") as file:
        return os.pread(file.fileno(), size, offset)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)
        os.fdatasync(file.fileno())
