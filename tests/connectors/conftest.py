import os

import pytest

from kvd.connectors.common import digests

MIB = 1 << 20


@pytest.fixture(params=["small", "large"])
def bytes_hashed(request, monkeypatch):
    """Counts what is hashed in full. "large" takes the way of checkpoints over 1 GiB."""
    if request.param == "large":
        monkeypatch.setattr(digests, "SHA256_UP_TO", MIB)
        monkeypatch.setattr(digests, "PART", MIB + 1)
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(n := read(*args)) or n)
    return counts
