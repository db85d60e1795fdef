"""Batches against a plain bytearray, and xxhash's own Python interface."""

import ctypes
import mmap
import os
import random

import numpy as np
import pytest
import xxhash

from kvd.disk.drive import Drive, aligned, checksums, folder

PAGE = 4096
SIZES = [0, 1, 68, 511, 512, 2048, 4095, 4096, 4097, 6144, 70_000, 262_144]


@pytest.fixture
def file(tmp_path, request, monkeypatch):
    if rule := getattr(request, "param", None):
        real = folder.alignments
        monkeypatch.setattr(folder, "alignments", lambda fd: tuple(map(max, real(fd), rule)))
    drive = Drive(tmp_path / "drive", deadline=60)
    (file,) = drive.open(["data"]).result()
    file.resize(64 << 20).result()
    yield file
    drive.close().result()


def noise(size):
    array = aligned(size)
    array[:] = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    return array


@pytest.mark.parametrize("file", [(4, 512), (512, 4096), (4096, 4096)], indirect=True, ids=str)
def test_any_rows_reach_the_file_and_come_back_without_touching_their_neighbours(file, tmp_path):
    rng, source = random.Random(1), noise(1 << 20)
    expected = bytearray(b"\xee" * (16 << 20))
    file.write_bytes(0, bytes(expected)).result()
    rows, end = [], 0
    for _ in range(300):
        size = rng.choice(SIZES)
        at = rng.choice([end, end + -end % PAGE, end + -end % PAGE + 3 * PAGE])
        start = rng.randrange(256) * 2048 + rng.choice([0, 0, 0, 1, 68])
        rows.append((at, start, size, rng.getrandbits(64)))
        end = at + size
        expected[at : end + -end % PAGE] = bytes(source[start : start + size]) + bytes(-end % PAGE)
    offsets, starts, sizes, seeds = np.array(rows, np.uint64).T
    sums = file.write(offsets, starts + np.uint64(source.ctypes.data), sizes, seeds).result()
    assert (tmp_path / "drive/data").read_bytes()[: len(expected)] == expected
    assert sums.tolist() == [
        xxhash.xxh3_64_intdigest(bytes(expected[at : at + size]), seed)
        for at, _, size, seed in rows
    ]
    assert (checksums(starts + np.uint64(source.ctypes.data), sizes, seeds) == sums).all()

    ranges = [(at, size) for at, _, size, _ in rows]
    ranges += [(rng.randrange(end), rng.choice(SIZES)) for _ in range(100)]
    target, wanted, places, place = noise(24 << 20), bytearray(noise(24 << 20)), [], 0
    for at, size in ranges:
        place += rng.choice([0, -place % 2048, -place % 2048, 3])
        places.append(target.ctypes.data + place)
        wanted[place : place + size] = expected[at : at + size]
        place += size
    offsets, sizes = np.array(ranges).T
    sums = file.read(offsets, places, sizes, 7).result()
    assert bytes(target) == wanted
    assert sums.tolist() == [
        xxhash.xxh3_64_intdigest(bytes(expected[at : at + size]), 7) for at, size in ranges
    ]


def test_more_rows_than_one_call_takes_and_a_row_larger_than_the_bounce_buffer(file):
    source, target = noise(21 << 20), aligned(21 << 20)
    steps = np.arange(8000)
    file.write(steps * 512, source.ctypes.data + steps * 1024, 512).result()
    assert (
        bytes(file.read_bytes(0, 8000 * 512).result())
        == source[: 8000 * 1024].reshape(-1, 1024)[:, :512].tobytes()
    )
    file.write(PAGE, source.ctypes.data + 1, 20 << 20).result()
    file.read(PAGE, target.ctypes.data + 3, 20 << 20).result()
    assert (target[3:][: 20 << 20] == source[1:][: 20 << 20]).all()


def test_nothing_enters_the_page_cache(file, tmp_path):
    if os.stat(tmp_path).st_dev == os.stat("/dev/shm").st_dev:
        pytest.skip("the folder is in memory")
    file.write_bytes(0, noise(5_000_001)[1:]).result()
    file.sync().result()
    file.read_bytes(68, 6_000_000).result()
    with open(tmp_path / "drive/data", "rb") as raw:
        mapped = np.frombuffer(mmap.mmap(raw.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    resident = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE)
    address, size = ctypes.c_void_p(mapped.ctypes.data), ctypes.c_size_t(len(mapped))
    assert ctypes.CDLL(None).mincore(address, size, resident) == 0
    assert not any(resident.raw)


def test_a_file_is_allocated_keeps_what_fits_and_never_grows_by_a_write(file, tmp_path):
    path, data = tmp_path / "drive/data", noise(3 * PAGE)
    assert path.stat().st_blocks * 512 >= 64 << 20
    file.write_bytes(0, data).result()
    file.resize(2 * PAGE).result()
    assert path.read_bytes() == bytes(data[: 2 * PAGE])
    with pytest.raises(ValueError, match="passes the end"):
        file.write_bytes(0, data)
    with pytest.raises(ValueError, match="multiple of 4096"):
        file.write_bytes(512, b"x")
    assert file.read([2 * PAGE], data.ctypes.data, PAGE).result().tolist() == [0]
    assert len(file.read([], [], []).result()) == 0
    file.resize(3 * PAGE).result()
    assert path.read_bytes()[2 * PAGE :] == bytes(PAGE)


def test_a_write_that_is_not_hashed_is_still_made(file):
    source = noise(PAGE)
    assert file.write(0, source.ctypes.data, PAGE, hashed=False).result().tolist() == [0]
    assert bytes(file.read_bytes(0, PAGE).result()) == bytes(source)
