"""Shared tensors get huge pages where the host has them, and no memory that they lacked."""

import fcntl
import os
import re
from pathlib import Path

import pytest
import torch

import kvd
from kvd.client.shared import segment_of, shared_zeros
from kvd.system import mapping
from tests.daemons import Daemon

MIB = 1 << 20
MODEL = kvd.Model("huge", block_tokens=1, layers=1, kv_heads=1, head_dim=1 << 15, dtype="uint8")


def huge_bytes(pid):
    text = Path(f"/proc/{pid}/smaps").read_text()
    own = re.findall(r"memfd:kvd-pages.*?ShmemPmdMapped: +(\d+)", text, re.DOTALL)
    return 1024 * sum(map(int, own))


def memory_of(tensor):
    return os.fstat(segment_of(tensor).fd).st_blocks * 512


def test_an_attach_keeps_the_bytes_and_the_holes():
    tensor = kvd.shared_empty((256, 2, 1, 1 << 15), dtype=torch.uint8)
    written = torch.randint(1, 256, (100, 2, 1, 1 << 15), dtype=torch.uint8)
    tensor[20:120] = written  # from 1.25 to 7.5 MiB, so two huge pages are whole
    before, others = memory_of(tensor), huge_bytes("self")
    with Daemon() as daemon, kvd.connect(daemon.socket) as client:
        cache = client.attach(MODEL, [tensor], layout="BKND")
        assert memory_of(tensor) == before
        moved, mapped = huge_bytes("self") - others, huge_bytes(daemon.process.pid)
        cache.put([b"key"], [50]).result(60)
        cache.get([b"key"], [200]).result(60)
    assert torch.equal(tensor[20:120], written) and torch.equal(tensor[200], written[30])
    if not moved:
        pytest.skip("this host gave no huge page")
    assert mapped == moved or mapped == 0  # Linux 6.12 and older may map them small


@pytest.mark.parametrize("size", [0, 1, 4096, 2 * MIB, 5 * MIB + 3])
def test_zeros_have_all_their_memory_and_no_more(size):
    tensor = shared_zeros(size, dtype=torch.uint8)
    assert tensor.shape == (size,) and not tensor.any()
    assert not size or size <= memory_of(tensor) < size + 2 * MIB


@pytest.mark.parametrize("size", [1, 2 * MIB, 3 * MIB + 5])
def test_a_mapping_begins_at_a_huge_page_and_leaves_nothing_around_it(size):
    with os.fdopen(os.memfd_create("aligned"), "wb") as file:
        file.truncate(size)
        addresses = [mapping.map_shared(file.fileno(), size) for _ in range(20)]
        for address in addresses:
            mapping.unmap(address, size)
        with pytest.raises(OSError):
            mapping.map_shared(file.fileno(), 0)
    assert not any(address % (2 * MIB) for address in addresses)
    assert "memfd:aligned" not in Path("/proc/self/maps").read_text()


def test_a_file_that_cannot_be_written_is_refused_before_anything_is_unmapped(monkeypatch):
    unmapped = []
    monkeypatch.setattr(mapping._libc, "munmap", lambda *room: unmapped.append(room))
    with os.fdopen(os.memfd_create("sealed", os.MFD_ALLOW_SEALING), "wb") as file:
        file.truncate(MIB)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        with pytest.raises(PermissionError):
            mapping.map_shared(file.fileno(), MIB)
    assert not unmapped
