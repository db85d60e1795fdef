import itertools

import pytest


@pytest.fixture(autouse=True)
def same_keys_in_any_order(monkeypatch):
    """A ghost is a short hash, so a few keys pass for evicted ones. No test may move another's."""
    monkeypatch.setattr("tests.store.eviction.rig._numbers", itertools.count())
