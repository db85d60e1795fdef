"""The stored pools of each format."""

import fcntl
import lzma
import os
from pathlib import Path

import numpy as np
import torch

from kvd.daemon import pool_file, startup
from kvd.daemon.config.settings import Settings
from kvd.daemon.numa import Placement

SAMPLE_SIZE = 1 << 20
FORMAT_AT, BOOT_ID_AT = 8, 24


def unpack(version, path):
    """The stored pool, as if it had been written since this host booted."""
    data = lzma.decompress(Path(__file__).with_name(f"pool-format-{version}.xz").read_bytes())
    with path.open("wb") as file:
        file.truncate(len(data))
        for page in np.flatnonzero(np.frombuffer(data, "u8").reshape(-1, 512).any(axis=1)) * 4096:
            os.pwrite(file.fileno(), data[page : page + 4096], page)
    patch(path, BOOT_ID_AT, Path("/proc/sys/kernel/random/boot_id").read_bytes().strip())
    return path


def patch(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def counted_kv(tokens):
    return torch.arange(1, 2 * 2 * tokens * 2 * 32 + 1, dtype=torch.int32).view(2, 2, tokens, 2, 32)


def blocks_at_start(path, size=SAMPLE_SIZE, **settings):
    file = pool_file.claim(Settings(pool_file=str(path), pool_size=size, **settings))
    opened = startup.open_store(size, file, Placement("off"))
    fcntl.flock(file.fd, fcntl.LOCK_UN)  # the mapping would keep the lock
    os.close(file.fd)
    return sum(blocks for blocks, _ in opened.stored().values())
