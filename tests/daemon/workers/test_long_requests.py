"""Requests of so many keys that the daemon serves them in parts."""

import pytest
import torch

import kvd
from tests.daemons import Daemon

KEYS = [b"%d" % number for number in range(10_000)]


def attached(client, name):
    """A cache whose blocks are two pages, and its pages, each of which holds its own number."""
    model = kvd.Model(name, block_tokens=2, layers=1, kv_heads=1, head_dim=2, dtype=torch.int32)
    pages = kvd.shared_empty((80_000, 2, 1, 2), dtype=torch.int32)
    pages[:] = torch.arange(80_000).view(-1, 1, 1, 1)
    return model, client.attach(model, [pages], layout="BKND"), pages[:, 1, 0, 1]


def test_only_the_last_block_is_short_and_a_miss_counts_from_the_first(client, name):
    model, cache, pages = attached(client, name)
    cache.put(KEYS, range(19_999), tail=1).result()
    assert client.lookup(model, KEYS[:-1]) == 9_999
    cache.get(KEYS, range(20_000, 39_999), tail=1).result()
    assert pages[20_000:40_000].tolist() == [*range(19_999), 39_999]
    with pytest.raises(kvd.Miss) as caught:
        cache.get([*KEYS[:9_000], *[b"absent"] * 31_000], range(80_000)).result()
    assert caught.value.loaded == 9_000


def test_a_page_named_twice_is_refused_before_any_part_is_copied(client, name):
    _, cache, pages = attached(client, name)
    cache.put(KEYS, range(20_000)).result()
    with pytest.raises(kvd.InvalidRequest, match="page 20000 is named twice"):
        cache.get(KEYS, [*range(20_000, 39_999), 20_000]).result()
    assert pages.tolist() == list(range(80_000))


def test_a_put_that_outgrows_the_pool_keeps_its_beginning():
    with Daemon(pool_size=6_000 * 2048) as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        model, cache, _ = attached(client, "long")
        with pytest.raises(kvd.PoolFull) as caught:
            cache.put(KEYS, range(20_000)).result()
        assert caught.value.stored == client.lookup(model, KEYS) == 6_000
