"""Drives that are copied, slow or back at a bad time neither revive a block nor lose one."""

import asyncio
import shutil
import threading

from kvd.disk import disk
from kvd.disk.drive.folder import Folder
from kvd.disk.volume import Volume
from tests.disk.faults import Faults
from tests.disk.node import MIB, Node, Prompt, in_loop, running, until


@in_loop
async def test_a_copy_of_a_folder_becomes_a_drive_of_its_own(tmp_path):
    a, b, prompts = tmp_path / "a", tmp_path / "b", [Prompt(f"p{n}", 1) for n in range(4)]
    async with running([a]):
        pass
    shutil.copytree(a, b)
    async with running([a, b]) as node:
        for prompt in prompts:
            await node.save(prompt)
        assert all(drive.used for drive in node.disk.stats().drives)
    async with running([a]) as node:
        await node.clear()
    async with running([a, b]) as node:
        assert not node.disk.stored()


@in_loop
async def test_a_stale_drive_serves_nothing_while_the_one_that_knows_is_slow(tmp_path, monkeypatch):
    stale, slow, prompt = tmp_path / "stale", tmp_path / "slow", Prompt("p", 2)
    async with running([stale]) as node:
        await node.save(prompt)
    async with running([stale, slow]):
        pass
    async with running([slow]) as node:
        await node.clear()
    awake, open_folder = threading.Event(), Folder.open

    def late(folder, names):
        if folder._path == slow:
            awake.wait()
        return open_folder(folder, names)

    monkeypatch.setattr(Folder, "open", late)
    monkeypatch.setattr(disk, "_START_SECONDS", 0)
    node, events = Node([stale, slow], MIB, MIB, {}), []
    node.disk.listen(lambda: events.append("stored"))
    try:
        await node.disk.start()
        await until(lambda: node.disk._keepers[0].has_answered)
        await asyncio.sleep(0.1)  # time to go wrong
        awake.set()
        await node.disk.loaded()
        assert not events
    finally:
        awake.set()
        await node.disk.close()


@in_loop
async def test_a_drive_that_returns_during_a_removal_keeps_its_other_blocks(tmp_path, monkeypatch):
    a, b, kept, removed = tmp_path / "a", tmp_path / "b", Prompt("kept", 2), Prompt("removed", 2)
    async with running([a]) as node:
        await node.save(kept)
    async with running([b]) as node:
        await node.save(removed)
    faults, entered, go_on = Faults(monkeypatch, b), asyncio.Event(), asyncio.Event()
    commit = Volume.commit

    async def held_up(volume):
        entered.set()
        await go_on.wait()
        return await commit(volume)

    async with running([a, b], deadline=1) as node:
        a.rename(tmp_path / "away")
        a.touch()
        await until(lambda: node.problems)
        faults.hang("sync")
        removal = asyncio.create_task(node.remove(removed))
        await until(lambda: faults.hung)
        with monkeypatch.context() as patch:
            # The drive is back, has its id, and has yet to write its header.
            patch.setattr(
                Volume,
                "commit",
                lambda v: held_up(v) if v.is_loaded and v.drive.path == a else commit(v),
            )
            a.unlink()
            (tmp_path / "away").rename(a)
            await entered.wait()
        faults.mend()
        await asyncio.wait([removal], timeout=0.1)
        go_on.set()
        await removal
        await node.disk.loaded()
        assert await node.disk.flush(60) == 0 and node.on_disk(kept) == [0, 1]
    async with running([a, b]) as node:
        assert [await node.restores(prompt) for prompt in (kept, removed)] == [2, 0]
