"""Format 2, as docs/pool-format.md gives it, and the way to it from format 1."""

import os
import struct
import zlib

import pytest

import kvd
from tests import oracle, released
from tests.daemon.helpers import memory_folder, refusal, small_model
from tests.daemon.samples import SAMPLE_SIZE, blocks_at_start, counted_kv, patch, unpack
from tests.daemons import Daemon

MIB = 1 << 20
CAPACITY_AT, RECORDS_AT = 16, 128
WRITERS = {"fused": "BHNKD", "planes": "BHKND", "plain": "KBNHD"}


@pytest.fixture
def path():
    with memory_folder() as folder:
        yield folder / "pool"


def write_sample(client):
    """What the stored pool holds. Never write it again: a new format gets a new sample."""
    for name, layout in WRITERS.items():
        worker = oracle.Worker(small_model(name), layout, page_tokens=2)
        oracle.put_all(client, [worker], counted_kv(10))


def serves_the_sample(path, size=SAMPLE_SIZE):
    with Daemon(pool_file=path, pool_size=size) as daemon, kvd.connect(daemon.socket) as client:
        return all(
            oracle.all_read(client, oracle.deployment(small_model(name), tp=2), counted_kv(10))
            for name in WRITERS
        )


def record(*fields):
    packed = struct.pack("<5Q", *fields)
    return packed + struct.pack("<Q", zlib.crc32(packed))


def test_the_stored_sample_of_format_2_is_served(path):
    assert serves_the_sample(unpack(2, path))


def test_slots_lie_as_the_manual_says(path):
    with Daemon(pool_file=path, pool_size=SAMPLE_SIZE) as daemon, kvd.connect(daemon.socket) as one:
        write_sample(one)
    data = path.read_bytes()
    slots = data[struct.unpack_from("<5Q", data, RECORDS_AT)[4] :]
    block = counted_kv(10)[:, :, :4].unflatten(2, (2, 2))  # [layer, plane, page, token, head, dim]
    for order, named in (("LBHNKD", b'"LBHNKD", null, 2]'), ("LBHKND", b'"LBHKND", null, 2]')):
        assert named in data
        assert block.permute([*map("LKBNHD".index, order)]).numpy().tobytes() in slots
    assert block.permute([*map("LKBNHD".index, "LHKBND")]).numpy().tobytes() in slots


def test_the_header_says_where_the_parts_lie(path):
    """A larger pool, made by hand: the slots stay, and the tables move behind them."""
    data = unpack(2, path).read_bytes()
    _, rows, names, extents, slots = struct.unpack_from("<5Q", data, RECORDS_AT)
    new_names, new_extents = slots + 8 * MIB, slots + 40 * MIB
    os.truncate(path, new_extents + 32 * MIB)
    for old, new in ((names, new_names), (extents, new_extents)):
        patch(path, new, data[old : old + 4096])
    patch(path, RECORDS_AT + 48, record(8 * MIB, rows + 4096, new_names, new_extents, slots))
    patch(path, CAPACITY_AT, struct.pack("<Q", 8 * MIB))
    patch(path, names, bytes(4096))
    assert serves_the_sample(path, 8 * MIB)


@pytest.mark.parametrize("damage", ["a bit", "overlap"])
def test_a_pool_whose_record_is_damaged_starts_empty(path, damage, caplog):
    fields = struct.unpack_from("<5Q", unpack(2, path).read_bytes(), RECORDS_AT)
    overlapping = record(*fields[:4], fields[3])
    patch(path, RECORDS_AT, overlapping if damage == "overlap" else record(*fields)[:-8] + b"1")
    assert blocks_at_start(path) == 0
    assert "damaged" in caplog.text


def test_format_1_is_converted_in_its_header_alone(path):
    before = unpack(1, path).read_bytes()
    assert blocks_at_start(path) == 4
    after = path.read_bytes()
    assert struct.unpack_from("<Q", after, 8) == (2,)
    assert after[-2 * MIB :] == before[-2 * MIB :]
    patch(path, 8, struct.pack("<Q", 1))  # as if it was killed before its last step
    assert blocks_at_start(path) == blocks_at_start(path) == 4


def test_the_release_refuses_format_2_untouched(path):
    before = unpack(2, path).read_bytes()
    _, error = refusal(prefix=released.prefix(), pool_file=path, pool_size=SAMPLE_SIZE)
    assert "newer format version 2" in error
    assert path.read_bytes() == before
