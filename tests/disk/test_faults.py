"""Damaged files and bad drives cost their hits, and nothing else."""

import asyncio
import errno
import os
import random
import shutil
import stat
import subprocess
from contextlib import suppress

import numpy as np
import pytest

from kvd.disk import DriveFailed, DriveRefused
from kvd.disk.drive import scheduler
from kvd.errors import PullFailed
from tests.disk import damage
from tests.disk.faults import Clock, Faults, mounted
from tests.disk.node import MIB, Prompt, in_loop, running, until
from tests.disk.power_cuts import files_in, restore

QUICK = {"deadline": 0.1}  # for the probes; the deadlines follow `clock`


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(scheduler, "time", clock := Clock())
    return clock


@pytest.fixture
def faults(monkeypatch, tmp_path):
    yield (faults := Faults(monkeypatch, tmp_path / "a"))
    faults.mend()


def place_of(folder, prompt, block):
    """The file and offset of a block's bytes."""
    for path in folder.iterdir():
        if (offset := path.read_bytes().find(prompt.data[block].tobytes())) >= 0:
            return path, offset
    raise AssertionError("the block is in no file")


async def recovered(node):
    await until(lambda: not node.problems and not node.disk.loading, "the recovery")


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("kib", [2, 128])
@pytest.mark.parametrize("harm", ["flipped", "torn", "misplaced"])
@in_loop
async def test_a_damaged_block_is_a_miss_is_counted_and_can_be_stored_again(tmp_path, harm, kib):
    prompt, other = Prompt("prompt", 3, kib), Prompt("other", 2, kib)
    async with running([tmp_path]) as node:
        await node.save(prompt)
        await node.save(other)
        path, offset = place_of(tmp_path, prompt, 1)
        if harm == "misplaced":  # with whatever follows the block in its last page, or the next
            size = 4096 if kib == 2 else (kib + 4) << 10
            damage.misplace(path, offset, place_of(tmp_path, other, 1)[1], size)
        else:
            {"flipped": damage.flip_bit, "torn": damage.tear}[harm](path, offset + (kib << 10) - 1)
        assert [await node.restores(one) for one in (prompt, other, prompt)] == [1, 2, 1]
        assert node.disk.stats().corrupt_blocks >= 1 and not node.problems
        await until(lambda: node.on_disk(prompt) == [0], "the rest of the prompt to go")
        await node.save(prompt)
        assert await node.restores(prompt) == 3


@in_loop
async def test_damage_to_any_written_sector_gives_no_wrong_or_removed_block(tmp_path, monkeypatch):
    for name in "fsync", "fdatasync":
        monkeypatch.setattr(os, name, lambda fd: None)
    kept, removed = Prompt("kept", 2, kib=2), Prompt("removed", 2, kib=2)
    cleared, rng = Prompt("cleared", 1, kib=2, model="other"), random.Random(0)
    async with running([tmp_path]) as node:
        for prompt in kept, removed, cleared:
            await node.save(prompt)
        await node.remove(removed)
        await node.clear(cleared.model.name)
    files = files_in(tmp_path)
    for name, data in files.items():
        written = np.flatnonzero(np.frombuffer(data, np.uint8))
        for sector in np.unique(written // 512).tolist():
            restore(tmp_path, files)
            damage.flip_bit(tmp_path / name, rng.choice(written[written // 512 == sector]))
            async with running([tmp_path]) as node:
                assert not node.problems
                if await node.restores(kept) < 2:
                    assert node.disk.stats().corrupt_blocks, f"sector {sector} of {name}"
                assert await node.restores(removed) == await node.restores(cleared) == 0


@pytest.mark.parametrize("when", ["running", "stopped"])
@pytest.mark.parametrize("harm", ["truncated", "deleted"])
@in_loop
async def test_any_file_may_be_lost(tmp_path, harm, when):
    old, removed, new = Prompt("old", 4), Prompt("removed", 2), Prompt("new", 4)
    async with running([tmp_path]) as node:
        await node.save(old)
        await node.save(removed)
        await node.remove(removed)
    files = files_in(tmp_path)

    def lose(path):
        os.truncate(path, 100) if harm == "truncated" else path.unlink()

    for name in files:
        restore(tmp_path, files)
        if when == "stopped":
            lose(tmp_path / name)
        async with running([tmp_path], **QUICK) as node:
            if when == "running":
                lose(tmp_path / name)
                with suppress(PullFailed):
                    await node.restores(old)
                await until(lambda n=node: n.disk.stats().drives[0].faults, "the fault")
            await recovered(node)
            if await node.restores(old) < old.count:
                stats = node.disk.stats()
                assert stats.corrupt_blocks or stats.drives[0].faults, f"{name} went unnoticed"
            assert await node.restores(removed) == 0
            await node.save(new)
        async with running([tmp_path]) as node:
            assert await node.restores(new) == new.count


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (errno.ENOSPC, "it is full"),
        (errno.EROFS, "it is read-only"),
        (errno.EIO, "Input/output error"),
        ("hung", "does not answer"),
    ],
)
@in_loop
async def test_a_drive_that_takes_no_write_is_named_once_and_used_again(
    tmp_path, faults, clock, caplog, fault, message
):
    old, new = Prompt("old", 4), Prompt("new", 4)
    async with running([tmp_path / "a"], **QUICK) as node:
        await node.save(old)
        faults.hang("write") if fault == "hung" else faults.fail("write", code=fault)
        await node.put(new)
        assert await node.disk.flush(0.05) >= new.count
        assert np.array_equal(await node.pull(new), new.data)
        if fault == "hung":
            await until(lambda: faults.hung)
            clock.now += 1000
        await until(lambda: node.problems, "the fault")
        assert message in node.problems[0]
        assert await node.disk.flush(0.1) >= new.count
        faults.mend()
        await recovered(node)
        assert await node.disk.flush(60) == 0
        assert [await node.restores(prompt) for prompt in (old, new)] == [4, 4]
        assert len(errors(caplog)) == 1


@in_loop
async def test_a_hung_write_holds_up_no_put_and_stores_no_other_bytes(tmp_path, faults):
    """The pool turns over several times while the drive still has to read from it."""
    prompts = [Prompt(f"p{number}", 8, kib=64) for number in range(8)]
    async with running([tmp_path / "a"], size=8 * MIB, pool=MIB) as node:
        faults.hang("write")
        for prompt in prompts:
            await node.put(prompt)
            assert np.array_equal(await node.get(prompt), prompt.data)
            await until(lambda: faults.hung)
        faults.mend()
        assert await node.disk.flush(60) == 0
        assert [await node.restores(prompt) for prompt in prompts][-1] == 8


@in_loop
async def test_a_hung_read_ends_its_pull_and_lands_in_no_other_block(tmp_path, faults, clock):
    old, new = Prompt("old", 4, kib=64), Prompt("new", 12, kib=64)
    async with running([tmp_path / "a"], size=2 * MIB, pool=MIB, **QUICK) as node:
        await node.save(old)
        await node.store.clear(None)
        faults.hang("read")
        pull = asyncio.create_task(node.pull(old))
        await until(lambda: faults.hung)
        clock.now += 1000
        await asyncio.wait([pull])
        assert pull.exception() or not len(pull.result())
        assert node.store.usage().quarantined
        await node.put(new)
        faults.mend()
        await until(lambda: not node.store.usage().quarantined, "the fence")
        assert np.array_equal(await node.get(new), new.data)
        await recovered(node)
        assert await node.restores(old) == 4


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("how", ["remove", "clear"])
@in_loop
async def test_a_drive_that_was_gone_brings_back_only_what_was_not_removed(tmp_path, how, restart):
    gone, paths = tmp_path / "gone", [tmp_path / "a", tmp_path / "b"]
    kept, dropped, new = Prompt("kept", 4), Prompt("dropped", 4, model="x"), Prompt("new", 4)
    async with running(paths[:1]) as node:
        await node.save(kept)
        await node.save(dropped)

    def come_back():
        paths[0].unlink()
        paths[0].symlink_to(gone) if restart else gone.rename(paths[0])

    async def check(node):
        # After a restart nobody knows what the drive has missed, so it starts empty.
        expected = [0 if restart else 4, 0, 4]
        assert [await node.restores(prompt) for prompt in (kept, dropped, new)] == expected

    async with running(paths, **QUICK) as node:
        paths[0].rename(gone)
        paths[0].touch()
        await until(lambda: node.problems, "the fault")
        assert await node.restores(kept) == 0
        await node.save(new)
        await (node.remove(dropped) if how == "remove" else node.clear(dropped.model.name))
        if not restart:
            come_back()
            await recovered(node)
            await check(node)
    if restart:
        come_back()
    async with running(paths) as node:
        await check(node)


@in_loop
async def test_a_second_daemon_is_refused_and_harms_nothing(tmp_path):
    prompt = Prompt("prompt", 4)
    async with running([tmp_path / "a"]) as node:
        await node.save(prompt)
        with pytest.raises(DriveRefused, match="another kvd daemon"):
            async with running([tmp_path / "b", tmp_path / "a"], size=2 * MIB):
                pass
        assert await node.restores(prompt) == 4
    async with running([tmp_path / "b"]) as node:
        assert not node.problems


@in_loop
async def test_a_file_system_without_direct_io_is_refused(tmp_path):
    with (
        mounted(tmp_path / "ram", "-t", "ramfs", "none") as path,
        pytest.raises(DriveRefused, match="has no O_DIRECT"),
    ):
        async with running([path]):
            pass


@in_loop
async def test_the_files_are_private_within_their_size_and_not_in_the_page_cache(tmp_path):
    folder, size = tmp_path / "a", 2 * MIB + 1000
    async with running([folder], size) as node:
        for number in range(8):
            await node.save(prompt := Prompt(f"p{number}", 4, kib=[2, 256][number % 2]))
            assert await node.restores(prompt) == 4
            found = [path.stat() for path in folder.iterdir()]
            assert sum(max(one.st_size, one.st_blocks * 512) for one in found) <= size
        assert node.disk.stats().evicted_blocks
    async with running([folder], size) as node:
        assert await node.restores(prompt) == 4
    assert {stat.S_IMODE(one.st_mode) for one in found} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    if not shutil.which("fincore"):
        pytest.skip("there is no fincore")
    command = ["fincore", "--noheadings", "--output=PAGES", *folder.iterdir()]
    if "tmpfs" not in subprocess.check_output(["stat", "-fc%T", folder], text=True):
        assert set(subprocess.check_output(command, text=True).split()) == {"0"}


@in_loop
async def test_a_drive_that_is_not_mounted_yet_is_away(tmp_path, monkeypatch):
    point, fstab = tmp_path / "nvme 0", tmp_path / "fstab"
    escaped = str(point).replace(" ", "\\040")
    fstab.write_text(
        f"/dev/a {tmp_path} ext4 noauto\n# none {escaped}/kvd ext4\n"
        "UUID=1 / ext4 rw 0 1\n/dev/b none swap sw\n"
        f" /dev/c\t{escaped}/  xfs nofail 0 2\r\n"
    )
    monkeypatch.setattr("kvd.disk.drive.folder._FSTAB", str(fstab))
    async with running([point / "kvd"], **QUICK) as node:
        assert f"lists {point}, and nothing is mounted" in node.problems[0]
        assert not point.exists()
        with pytest.raises(DriveFailed, match="has not reached"):
            await node.clear()
        (tmp_path / "source").mkdir()
        with mounted(point, "--bind", tmp_path / "source"):
            await recovered(node)
            await node.save(Prompt("p", 1))


@pytest.mark.parametrize("had_blocks", [False, True])
@in_loop
async def test_a_smaller_size_cures_a_drive_that_was_too_small(tmp_path, had_blocks):
    prompt = Prompt("p", 2)
    if not shutil.which("mkfs.ext4"):
        pytest.skip("there is no mkfs.ext4")
    subprocess.run(["mkfs.ext4", "-q", "-O", "^has_journal", tmp_path / "image", "16M"], check=True)
    with mounted(tmp_path / "a", "-o", "loop", tmp_path / "image") as path:
        if had_blocks:
            async with running([path]) as node:
                await node.save(prompt)
        async with running([path], 4 << 30) as node:
            assert "it is full" in node.problems[0]
        async with running([path], 10 * MIB) as node:
            assert not node.problems and await node.restores(prompt) == 2 * had_blocks
