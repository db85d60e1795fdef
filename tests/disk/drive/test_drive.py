"""A drive's folder, its faults and its recovery."""

import errno
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import wait

import numpy as np
import pytest

from kvd.disk.drive import Drive, DriveFailed, DriveRefused, aligned, scheduler
from tests.daemons import wait_until
from tests.disk.faults import Clock, Faults, mounted

PAGE, MIB = 4096, 1 << 20


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(scheduler, "time", clock := Clock())
    return clock


@pytest.fixture
def faults(monkeypatch, tmp_path):
    yield (faults := Faults(monkeypatch, tmp_path))
    faults.mend()


@pytest.fixture
def drive(tmp_path, clock):
    yield (drive := Drive(tmp_path / "drive", deadline=0.2, threads=4))
    drive.close()


@pytest.fixture
def file(drive):
    (file,) = drive.open(["data"]).result()
    file.resize(16 * MIB).result()
    file.write_bytes(0, b"a" * PAGE).result()
    return file


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_the_folder_is_private_and_a_second_opening_is_refused(drive):
    drive.path.mkdir(0o755)
    (drive.path / "old").touch(0o644)
    drive.open(["old", "new"]).result()
    assert [mode(drive.path / name) for name in (".", "old", "new")] == [0o700, 0o600, 0o600]
    second, third = Drive(drive.path), Drive(drive.path)
    with pytest.raises(DriveRefused, match="another kvd daemon"):
        second.open(["new"]).result()
    second.close().result()
    drive.close().result()
    assert len(third.open(["new"]).result()) == 1
    third.close().result()


def test_a_folder_that_others_use_keeps_its_mode_and_a_link_is_not_followed(drive, tmp_path):
    drive.path.mkdir()
    drive.path.chmod(0o755)
    (drive.path / "notes").write_text("mine")
    (drive.path / "data").symlink_to("notes")
    with pytest.raises(DriveRefused, match="data in it is not a plain file"):
        drive.open(["data"]).result()
    assert mode(drive.path) == 0o755


def test_a_file_system_without_direct_io_is_named(tmp_path):
    with mounted(tmp_path / "ram", "-t", "ramfs", "none") as path:
        drive = Drive(path)
        with pytest.raises(DriveRefused, match="has no O_DIRECT"):
            drive.open(["data"]).result()
        drive.close().result()


def test_a_lost_mount_is_not_replaced_by_the_file_system_under_it(tmp_path, drive):
    (tmp_path / "image").write_bytes(bytes(4 * MIB))
    if not shutil.which("mkfs.ext4"):
        pytest.skip("there is no mkfs.ext4")
    subprocess.run(["mkfs.ext4", "-q", tmp_path / "image"], check=True)
    with mounted(drive.path, "-o", "loop", tmp_path / "image"):
        (file,) = drive.open(["data"]).result()
        file.resize(PAGE).result()
    drive.failed().result()
    reopened = drive.reopen()
    wait_until(lambda: "nothing is mounted" in drive.fault)
    assert not os.listdir(drive.path)
    with mounted(drive.path, "-o", "loop", tmp_path / "image"):
        assert reopened.result()[0].size == PAGE
        drive.close().result()


def test_a_file_larger_than_the_drive_takes_no_space(drive, file):
    with pytest.raises(DriveFailed, match="it is full"):
        file.resize(1 << 60).result()
    assert (drive.path / "data").stat().st_size == 16 * MIB


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ("write", errno.ENOSPC, "it is full"),
        ("write", errno.EROFS, "it is read-only"),
        ("sync", errno.EIO, "Input/output error"),
    ],
)
def test_a_fault_fails_every_call_is_logged_once_and_ends(
    drive, file, faults, caplog, call, code, message
):
    faults.fail(call, code=code)
    with pytest.raises(DriveFailed, match=message):
        file.write_bytes(PAGE, b"b").result()
        file.sync().result()
    assert isinstance(file.read_bytes(0, 1).exception(0), DriveFailed)
    faults.fail("sync", code=code)
    faults.order.clear()
    reopened = drive.reopen()
    wait_until(lambda: len(faults.order) >= 3, "three probes")
    faults.mend()
    (again,) = reopened.result()
    assert message in drive.fault
    drive.ready()
    assert (drive.fault, drive.faults) == (None, 1)
    assert bytes(again.read_bytes(0, 2).result()) == b"aa"
    assert [record.levelname for record in caplog.records] == ["ERROR", "WARNING"]
    assert isinstance(file.sync().exception(0), DriveFailed)


def test_a_bad_sector_costs_only_its_rows(drive, file, faults):
    faults.fail("read")
    target = aligned(PAGE)
    assert file.read(0, target.ctypes.data, PAGE).result().tolist() == [0]
    assert drive.fault is None


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.unlink, "deleted"),
        (lambda path: shutil.rmtree(path.parent), "deleted"),
        (lambda path: os.truncate(path, PAGE), "truncated"),
    ],
    ids=["file", "folder", "truncated"],
)
def test_a_lost_file_confirms_no_sync_and_is_made_again(drive, file, harm, message):
    harm(drive.path / "data")
    with pytest.raises(DriveFailed, match=message):
        file.sync().result()
    assert drive.reopen().result()[0].size <= PAGE


def test_a_hung_read_fails_and_the_fence_and_the_reopening_wait_for_it(drive, file, faults, clock):
    faults.hang("read")
    target = aligned(PAGE)
    read = file.read(0, target.ctypes.data, PAGE)
    wait_until(lambda: faults.hung)
    clock.now += 1000
    with pytest.raises(DriveFailed, match="does not answer"):
        read.result()
    fence, reopened = drive.fence(), drive.reopen()
    assert not wait([fence, reopened], 0.2).done
    faults.mend()
    fence.result()
    assert bytes(target) == b"a" * PAGE
    assert reopened.result()


def test_a_cancelled_read_stops_and_is_fenced(drive, file, faults):
    faults.hang("read")
    target = aligned(16 * MIB)
    starts = np.arange(16) * MIB
    read = file.read(starts, target.ctypes.data + starts, MIB)
    wait_until(lambda: len(faults.hung) == 4)
    assert read.cancel()
    fence = drive.fence()
    assert not fence.done()
    faults.mend()
    fence.result()
    assert faults.order.count("read") == 4
    assert drive.fault is None


def test_writes_leave_threads_for_reads(file, faults):
    faults.hang("write")
    write = file.write_bytes(0, aligned(16 * MIB))
    wait_until(lambda: len(faults.hung) == 2)
    assert bytes(file.read_bytes(0, 1).result()) == b"a"
    assert len(faults.hung) == 2
    faults.mend()
    write.result()


def test_a_drive_that_answers_but_too_slowly_fails(clock):
    def crawl(_):
        clock.now += 9

    threads = scheduler.Scheduler(1, 10, pytest.fail)
    verdicts = []
    job = scheduler.Job(lambda step: (crawl(step), verdicts.append(threads.overdue())), steps=2)
    threads.submit(job).result()
    threads.stop(DriveFailed())
    assert verdicts[0] is None and "too slow" in verdicts[1]


def test_a_hung_drive_does_not_hang_the_exit(tmp_path):
    program = f"""
import os, threading
from kvd.disk.drive import Drive
(file,) = Drive({str(tmp_path)!r}).open(["data"]).result()
hung = threading.Event()
os.fdatasync = lambda fd: (hung.set(), threading.Event().wait())
file.sync()
hung.wait()
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=200).returncode == 0
