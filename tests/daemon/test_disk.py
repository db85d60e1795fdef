"""The disk's settings, taken together."""

import pytest

import kvd
from kvd.daemon.config.settings import Settings
from kvd.daemon.disk import check_disk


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
