import pytest

from kvd.disk import disk
from kvd.disk.drive import scheduler
from tests.disk.faults import Clock


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a busy machine no drive is too slow, or still locked when the next disk starts."""
    monkeypatch.setattr(scheduler, "time", Clock())
    for name in "_START_SECONDS", "_OPEN_SECONDS", "_CLOSE_SECONDS":
        monkeypatch.setattr(disk, name, 120)
