"""Puts and gets come after the caller's stream, on both paths, on the stand-in for torch."""

import threading

import pytest

import kvd
from tests.copy.cuda.late_torch import Stream
from tests.copy.cuda.workers import filled


@pytest.fixture(params=["cuda-ipc", "staged"])
def attached(request, monkeypatch, late, cuda_client, name):
    monkeypatch.setenv("KVD_STAGED", str(int(request.param == "staged")))
    worker, *rest = filled(name)
    assert worker.attach(cuda_client).path == request.param
    return worker, *rest


def queue_behind_a_gate(late, work):
    """On a stream that is now the caller's current one, and not the default."""
    late.set_stream(Stream())
    reached, gate = threading.Event(), threading.Event()
    late.stream.add(lambda: (reached.set(), gate.wait(60), work()))
    return reached, gate


def test_a_put_waits_for_the_pages_to_be_written(attached, late):
    worker, keys, pages, kv = attached
    worker.blank()
    reached, gate = queue_behind_a_gate(late, lambda: worker.fill(kv, pages))
    put = worker.cache.put(keys, pages)
    assert reached.wait(60) and not put.done()
    gate.set()
    put.result(60)
    worker.blank()
    worker.cache.get(keys, pages).result(60)
    assert worker.holds(kv, pages)


def test_a_get_waits_for_the_pages_earlier_use_and_close_for_the_get(attached, late):
    worker, keys, pages, kv = attached
    worker.cache.put(keys, pages).result(60)
    reached, gate = queue_behind_a_gate(late, worker.blank)
    get = worker.cache.get(keys, pages)
    assert reached.wait(60) and not get.done()
    threading.Timer(0.05, gate.set).start()
    worker.cache.close()
    get.result(0)
    assert worker.holds(kv, pages)


def test_a_request_cannot_be_captured_in_a_graph(attached, late):
    worker, keys, pages, _ = attached
    late.capturing = True
    with pytest.raises(kvd.InvalidRequest, match="graph"):
        worker.cache.put(keys, pages).result(60)


def test_an_error_on_the_callers_stream_stores_nothing(attached, late, cuda_client):
    worker, keys, pages, _ = attached
    late.set_stream(Stream())
    late.stream.add(lambda: 1 / 0)
    with pytest.raises(kvd.Unavailable, match="ZeroDivisionError"):
        worker.cache.put(keys, pages).result(60)
    assert cuda_client.lookup(worker.model, keys) == 0
