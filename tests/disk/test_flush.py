"""What a flush counts as unwritten, and the one at a stop."""

import asyncio
import math

from kvd.daemon import disk as daemon_disk
from tests.disk.faults import Faults
from tests.disk.node import MIB, Node, Prompt, in_loop, running, until


@in_loop
async def test_a_flush_counts_what_the_pool_evicts_before_it_is_written(tmp_path, monkeypatch):
    faults, evicted, removed = Faults(monkeypatch, tmp_path), Prompt("e", 4), Prompt("r", 3)
    async with running([tmp_path], 8 * MIB, MIB, deadline=600) as node:
        faults.hang("write")
        try:
            await node.put(evicted)
            await node.put(removed)
            flush = asyncio.create_task(node.disk.flush(60))
            await asyncio.sleep(0)
            await until(lambda: faults.hung)
            await node.store.remove([removed.space], removed.keys)
            await node.put(Prompt("all of the pool", 1, kib=1024))
        finally:
            faults.mend()
        assert await flush == 4 and not node.on_disk(evicted)
        assert await node.disk.flush(60) == 0


@in_loop
async def test_a_full_disk_gives_up_other_blocks_for_those_of_the_pool(tmp_path):
    used = [Prompt(f"used {n}", 16) for n in range(13)]
    async with running([tmp_path], 2 * MIB, 3 * MIB // 2) as node:
        for number in range(5):
            for prompt in used:
                await node.pull(prompt)
                await node.put(prompt)
            assert await node.disk.flush(60) == 0
            for prompt in (once := [Prompt(f"once {number} {n}", 16) for n in range(11)]):
                await node.put(prompt)
            assert not any(
                await asyncio.gather(*(node.disk.flush(60) for _ in range(number % 2 + 1)))
            )
        in_pool = [len(await node.get(prompt)) for prompt in once]
        assert sum(in_pool)
        assert all(len(node.on_disk(p)) >= n for p, n in zip(once, in_pool, strict=True))
        await until(lambda: not node.disk._blocks.rows["pins"].any(), "the end of the pins")


@in_loop
async def test_each_block_that_the_pool_evicts_unwritten_counts_as_skipped(tmp_path, monkeypatch):
    async with running([tmp_path], 8 * MIB, MIB) as node:
        await node.save(Prompt("written", 3))
        await node.save(dropped := Prompt("dropped", 2, model="other"))
        node.disk._blocks.drop(node.disk._blocks.find(dropped.space, dropped.keys))
        # The disk hears of these blocks only when they have gone, as it may during a long put.
        monkeypatch.setattr(node.store, "tap", None)
        with monkeypatch.context() as patch:
            patch.setattr(node.disk._backlog, "catch_up", lambda: None)
            await node.put(Prompt("skipped", 5))
            await node.put(Prompt("all of the pool", 1, kib=1024))
        assert await node.disk.flush(60) == 0
        assert node.disk.stats().skipped_blocks == 5


@in_loop
async def test_a_backlog_far_behind_forgets_only_what_has_left_the_pool(tmp_path, monkeypatch):
    monkeypatch.setattr("kvd.disk.backlog._PRUNED_ROWS", 1)
    faults, prompts = Faults(monkeypatch, tmp_path), [Prompt(str(n), 8) for n in range(100)]
    async with running([tmp_path], 8 * MIB, MIB // 2, deadline=600) as node:
        backlog = node.disk._backlog
        faults.hang("write")
        try:
            for prompt in prompts:
                await node.put(prompt)
                backlog.catch_up()
                await until(lambda: backlog._prune_at < math.inf)
                assert backlog.size <= 2 * MIB
        finally:
            faults.mend()
        await until(lambda: not len(backlog) and not backlog.size)
        for prompt in prompts:
            assert len(node.on_disk(prompt)) >= len(await node.get(prompt))


@in_loop
async def test_a_stop_writes_what_still_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(daemon_disk, "_LAST_FLUSH_SECONDS", 60)
    prompt, node = Prompt("p", 4), Node([tmp_path], MIB, MIB, {})
    await node.disk.start()
    await node.disk.loaded()
    await node.put(prompt)
    assert not node.on_disk(prompt)
    await daemon_disk.stop_disk(node.disk)
    async with running([tmp_path]) as node:
        assert await node.restores(prompt) == 4


@in_loop
async def test_a_stop_does_not_wait_for_a_hung_drive(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(daemon_disk, "_LAST_FLUSH_SECONDS", 0.01)
    monkeypatch.setattr("kvd.disk.disk._CLOSE_SECONDS", 0.01)
    caplog.set_level("INFO")
    faults, node = Faults(monkeypatch, tmp_path), Node([tmp_path], MIB, MIB, {"deadline": 600})
    await node.disk.start()
    await node.disk.loaded()
    faults.hang("write", "sync")
    try:
        await node.put(Prompt("p", 4))
        await until(lambda: faults.hung)
        await daemon_disk.stop_disk(node.disk)
    finally:
        faults.mend()
    assert "4 blocks are not on disk" in caplog.text
