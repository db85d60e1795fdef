"""The files, read by docs/disk-format.md alone."""

import json
import struct
import time
import zlib

import pytest
from xxhash import xxh3_64_intdigest as xxh3

from kvd.disk import DriveRefused
from kvd.disk.format import MAX_DISK_SIZE, sizes_for
from tests.disk.node import MIB, Prompt, in_loop, running


def parts_of(header):
    magic, seal, version, size = struct.unpack_from("<8sQII", header)
    assert (magic, version, seal) == (b"kvd-disk", 1, xxh3(header[16 : 24 + size]))
    rest = header[24 : 24 + size]
    while rest:
        end = 4 + int.from_bytes(rest[:4], "little")
        yield rest[4:end]
        rest = rest[end:]


@in_loop
async def test_the_files_are_as_the_page_says(tmp_path):
    prompt, began = Prompt("p", 2, kib=128), time.time()
    async with running([tmp_path]) as node:
        await node.save(prompt)
    files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    assert files["header0"] == files["header1"]
    fields, deflated = parts_of(files["header0"])
    assert {*json.loads(fields)} == {"id", "sequence", "records", "known", "missed", "budget"}
    parent, digest = bytes(40), xxh3(zlib.decompress(deflated))
    for n, block in enumerate(prompt.data):
        record = files["index"][128 * n : 128 * n + 128]
        key = f"p/{n}".encode().ljust(32, b"\0") + struct.pack("<Q", 3)
        shape, page, written, checksum, spare, seal = struct.unpack_from("<6Q", record, 80)
        assert (record[:80], shape, spare, seal) == (key + parent, digest, 0, xxh3(record[:120], n))
        assert began - 1 < written / 1000 <= time.time()
        stripes = block.reshape(4, 32 << 10)
        table = [xxh3(stripe, xxh3(key, digest) + i) for i, stripe in enumerate(stripes)]
        assert files["data"][4096 * page :].startswith(block.tobytes() + struct.pack("<4Q", *table))
        assert checksum == sum(table) % 2**32
        parent = key
    assert not any(files["index"][256:])


@in_loop
async def test_another_format_is_refused_and_left_alone(tmp_path):
    sealed = struct.pack("<II", 2, 0)
    header = (b"kvd-disk" + struct.pack("<Q", xxh3(sealed)) + sealed).ljust(4096, b"\0")
    (tmp_path / "header0").write_bytes(header)
    with pytest.raises(DriveRefused, match=r"format 2.*upgrade kvd"):
        async with running([tmp_path]):
            pass
    assert (tmp_path / "header0").read_bytes() == header


@pytest.mark.parametrize("size", [MIB, MIB + 4095, 10**8, 48 << 30, 2 << 40, MAX_DISK_SIZE])
def test_the_files_stay_within_the_size_and_most_of_it_is_for_blocks(size):
    assert sum(files := sizes_for(size).of_files) <= size
    assert files[-1] > size * (0.89 if size < 10**8 else 0.96)
