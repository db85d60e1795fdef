"""The staged path of an accelerator, on the stand-in for torch."""

import pytest

import kvd
from tests.copy.cuda.workers import filled
from tests.end_to_end.test_any_topology import round_trip

# With NVIDIA's driver the shared area itself is pinned. Others pass through torch's pinned memory.
pytestmark = pytest.mark.parametrize("late", ["cuda", "xpu"], indirect=True)


@pytest.fixture(autouse=True)
def small_trays(late, monkeypatch):
    """Of a few keys each, so that all are used again and again."""
    monkeypatch.setenv("KVD_STAGED", "1")
    monkeypatch.setattr("kvd.client.paths.staging._TRAY_BYTES", 400 << 10)


@pytest.mark.parametrize("seed", range(4))
def test_any_topology(cuda_client, name, seed, monkeypatch):
    monkeypatch.setattr("kvd.client.paths.staging._TRAY_BYTES", [1, 1 << 20][seed % 2])
    round_trip(cuda_client, name, seed)


@pytest.mark.parametrize("layout", ["KBNHD", "BLKHND"])
def test_layer_by_layer_through_many_trays(cuda_daemon, cuda_client, name, layout):
    worker, keys, pages, kv = filled(name, 23, layout)
    cache = worker.attach(cuda_client)
    assert cache.path == "staged" and cuda_daemon.metric("kvd_cuda_fallback_workers") == 0
    for put in [cache.put(keys, pages, layers=[layer]) for layer in (1, 0)]:
        put.result(60)
    for layers in ([1], None):
        worker.blank()
        cache.get(keys, pages, layers=layers).result(60)
        assert worker.holds(kv, pages, layers)


def test_a_miss_has_loaded_the_leading_keys_when_it_is_reported(cuda_client, name):
    worker, keys, pages, kv = filled(name, 23)
    cache = worker.attach(cuda_client)
    cache.put(keys[:13] + keys[14:], pages[:13] + pages[14:]).result(60)
    worker.blank()
    assert cache.get(keys, pages).exception(60).loaded == 13
    assert worker.holds(kv[:, :, : 13 * 16], pages)


def test_a_wrong_choice_is_refused(cuda_client, name, monkeypatch):
    monkeypatch.setenv("KVD_STAGED", "maybe")
    with pytest.raises(kvd.InvalidRequest, match="KVD_STAGED"):
        filled(name)[0].attach(cuda_client)
