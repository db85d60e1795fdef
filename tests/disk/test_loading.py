"""A large index: what it costs in memory, and removals while it loads."""

import asyncio
import gc
import tracemalloc

import numpy as np

from kvd.disk.format import RECORD, Header, seals
from tests.disk.node import MIB, Node, Prompt, in_loop, running


async def made_up(folder, count, size):
    """An index of `count` blocks in chains of 32. Only the first has bytes. Returns the keys."""
    async with running([folder], size) as node:
        await node.save(Prompt("first", 1, kib=2))
    records = np.repeat(np.fromfile(folder / "index", RECORD, 1), count)
    numbers = np.arange(count)
    records["key"][1:, :4] = np.random.default_rng(0).integers(0, 2**63, (count - 1, 4))
    records["key"][1:, 4] = 32
    records["parent"] = np.roll(records["key"], 1, axis=0) * (numbers % 32 != 0)[:, None]
    records["page"] = numbers
    records["seal"] = seals(records, numbers)
    header = Header.decode((folder / "header0").read_bytes())._replace(records=count).encode()
    for name, data in ("index", records), ("header0", header), ("header1", header):
        with open(folder / name, "r+b") as file:
            file.write(data)
    return records["key"].copy()


@in_loop
async def test_a_block_takes_under_100_bytes(tmp_path):
    """The tables are allocated whole, and touched as they fill. All else is traced."""
    count, size = 200_000, 900 * MIB
    await made_up(tmp_path, count, size)
    disk = Node([tmp_path], size, MIB, {}).disk
    tracemalloc.start()
    try:
        await disk.start()
        await disk.loaded()
        gc.collect()
        traced, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        await disk.close()
        (tmp_path / "data").unlink()
    assert disk.stats().blocks == count
    ranking = disk._blocks.ranking
    row = sum(table.itemsize for table in (*ranking._tables[4:], ranking._policy.rows))
    ghosts = ranking._policy.ghosts.itemsize * ranking._policy.state["ghosts_per_block"][0]
    assert row + ghosts + traced / count < 100


@in_loop
async def test_a_removal_reaches_blocks_that_are_not_loaded_yet(tmp_path):
    keys, space = await made_up(tmp_path, 40_000, 170 * MIB), Prompt("first", 1, kib=2).space
    disk = Node([tmp_path], 170 * MIB, MIB, {}).disk
    await disk.start()
    while not disk.stored():
        await asyncio.sleep(0)
    assert disk.loading and not disk.has_whole(space, keys[-32:]).any()
    await disk.remove([space], keys[[31, -16]])
    await disk.close()
    async with running([tmp_path], 170 * MIB) as node:
        gone = np.flatnonzero(~node.disk.has_whole(space, keys))
        assert gone.tolist() == [31, *range(40_000 - 16, 40_000)]
