import itertools
import os

import pytest

from kvd.connectors.common import digests

MIB = 1 << 20
_seeds = itertools.count()


@pytest.fixture(params=["small", "large"])
def bytes_hashed(request, monkeypatch):
    """Counts what is hashed in full. "large" takes the way of checkpoints over 1 GiB."""
    if request.param == "large":
        monkeypatch.setattr(digests, "SHA256_UP_TO", MIB)
        monkeypatch.setattr(digests, "PART", MIB + 1)
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(n := read(*args)) or n)
    return counts


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """The directory of a family's small model."""
    from tests.connectors.vllm import models  # it loads transformers, which few tests need

    root = tmp_path_factory.mktemp("models")

    def of(family):
        if not (root / family).exists():
            models.build(family).save_pretrained(root / family)
        return root / family

    return of


@pytest.fixture
def prompt():
    """Makes prompts that no other test has."""
    from tests.connectors.vllm import models

    return lambda length=600: models.prompt(next(_seeds), length)
