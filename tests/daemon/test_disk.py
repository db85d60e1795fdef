"""The disk's settings, taken together."""

import pytest

import kvd
from kvd.daemon import startup
from kvd.daemon.config.settings import Settings
from kvd.daemon.disk import check_disk, report_index, usual_index_bytes
from kvd.daemon.numa import Placement
from kvd.system import limits


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"disk_path": "/a"}, "as in --disk-size"),
        ({"disk_path": "/a", "disk_size": "17TiB"}, "lower disk_size"),
        ({"disk_path": [f"/{n}" for n in range(256)], "disk_size": "1GiB"}, "shorten disk_path"),
    ],
)
def test_a_disk_that_cannot_be_is_refused_before_anything_is_made(settings, cure):
    with pytest.raises(kvd.InvalidRequest, match=cure):
        check_disk(Settings(**settings))


def test_a_size_without_a_path_is_not_ignored_in_silence(caplog):
    check_disk(Settings(disk_size="1GiB"))
    assert "there is no disk" in caplog.text


def test_the_disks_index_counts_as_memory(monkeypatch, caplog):
    monkeypatch.setattr(
        limits, "memory", lambda **_: limits.Memory(1 << 40, 1 << 30, "it", "add some")
    )

    def check(**disk):
        settings = Settings(**disk)
        startup.check_room(512 << 20, None, Placement(settings.numa), usual_index_bytes(settings))
        report_index(settings)

    check()
    check(disk_path="/a,/b", disk_size="16GiB")
    assert not caplog.text
    check(disk_path="/a,/b", disk_size="1TiB")
    assert "with small blocks the disk's index grows to 3.1" in caplog.text
    with pytest.raises(kvd.Unavailable, match="with 800 MiB for the disk's index"):
        check(disk_path="/a,/b", disk_size="4TiB")
