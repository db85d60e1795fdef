"""What `kvd doctor` says of folders that no daemon has opened yet."""

import fcntl
import os
import re
import subprocess
import sys
import threading

from kvd.cli import drive_checks
from kvd.cli.drive_checks import check_folders
from tests.daemon.helpers import in_own_mounts


def test_each_folder_is_judged_and_none_is_changed(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "locked").mkdir()
    fd = os.open(tmp_path / "locked", os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX)
    paths = [str(tmp_path / name) for name in ("new/deep", "second", "file/below", "locked")]
    fine, shared, no_folder, locked = check_folders(paths, 1 << 20)
    os.close(fd)
    assert fine.level == "ok"
    assert (shared.level, shared.cure) == ("warn", "give one folder on each drive")
    assert no_folder == ("FAIL", f"cannot use {paths[2]}: it is not a folder", no_folder.cure)
    assert locked.level == "FAIL" and "daemon is using it" in locked.found
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "locked"]


def test_folders_on_one_drive_need_their_room_together(tmp_path):
    first, second = check_folders([f"{tmp_path}/a", f"{tmp_path}/b"], 1 << 49)
    assert first.found.startswith(f"{tmp_path}/a needs 512 TiB more")
    assert "/b, with the folders before it on its drive, needs " in second.found


def test_a_drive_that_hangs_does_not_hang_the_doctor(monkeypatch):
    hung = threading.Event()
    monkeypatch.setattr(drive_checks, "_survey", lambda _: hung.wait())
    monkeypatch.setattr(drive_checks, "_TIMEOUT", 0)
    assert [one[:2] for one in check_folders(["/a"], 1)] == [("FAIL", "/a does not answer")]
    hung.set()


def test_file_systems_that_do_not_suit_are_named_with_the_cure(tmp_path):
    prefix = in_own_mounts(
        f"cd {tmp_path}; mkdir a b; mount -t ramfs none a; mount -t tmpfs -o ro none b; cd -"
    )
    flags = [f"--disk-path={tmp_path}/a,{tmp_path}/b,{tmp_path}/c", "--disk-size=900TiB"]
    command = [*prefix, sys.executable, "-m", "kvd", "doctor", f"--socket={tmp_path}/s", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    no_direct, read_only, small = re.findall(r"^FAIL +disk +(.*\n +fix: .*)", done.stdout, re.M)
    assert done.returncode == 1
    assert "no O_DIRECT" in no_direct and "read-only" in read_only
    assert "needs 900 TiB more" in small and "lower disk_size" in small
