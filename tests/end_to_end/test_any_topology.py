"""Any deployment reads what any other wrote."""

import random

import pytest

import kvd
from tests import oracle
from tests.daemons import Daemon


@pytest.fixture(scope="module")
def nhd_client():
    with Daemon(host_layout="NHD") as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        yield client


def round_trip(client, name, seed):
    rng = random.Random(seed)
    model = oracle.draw_model(rng, name)
    spec = model.groups["default"]
    tokens = rng.choice([3 * model.block_tokens, rng.randint(1, 4 * model.block_tokens)])
    kv = oracle.whole_kv(
        len(spec.layers), tokens, spec.kv_heads, spec.head_dim, spec.dtype, spec.planes, seed
    )
    # Some ranks of another deployment have stored already, so that pieces overlap.
    others = oracle.draw_deployment(rng, model)
    if some := rng.sample(others, rng.randint(0, min(len(others) - 1, 3))):
        oracle.put_all(client, some, kv)
    keys = oracle.put_all(client, oracle.draw_deployment(rng, model), kv)
    assert client.lookup(model, keys) == len(keys)
    assert oracle.all_read(client, oracle.draw_deployment(rng, model), kv)


@pytest.mark.parametrize("seed", range(100))
def test_through_an_hnd_pool(client, name, seed):
    round_trip(client, name, seed)


@pytest.mark.parametrize("seed", range(100, 120))
def test_through_an_nhd_pool(nhd_client, name, seed):
    round_trip(nhd_client, name, seed)
