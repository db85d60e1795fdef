"""Puts and gets come after the caller's current stream, and wait for no other."""

import pytest
import torch

from tests.copy.cuda.workers import filled

CYCLES = 4_000_000_000  # about two seconds


@pytest.fixture
def attached(client, name):
    worker, keys, pages, kv = filled(name)
    content = [buffer.clone() for buffer in worker.buffers]
    cache = worker.attach(client)
    # CUDA loads a kernel at its first use, and may wait for the whole device to do so.
    other = [key[::-1] for key in keys]
    cache.put(other, pages).result(60)
    cache.get(other, pages).result(60)
    torch.cuda._sleep(1)
    worker.blank()
    torch.cuda.synchronize()

    def refill():
        for buffer, source in zip(worker.buffers, content, strict=True):
            buffer.copy_(source)

    return worker, keys, pages, kv, refill


@pytest.fixture(params=["default", "side"])
def stream(request):
    return torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()


def test_a_put_waits_for_the_pages_to_be_written(attached, stream):
    worker, keys, pages, kv, refill = attached
    with torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
        refill()
        put = worker.cache.put(keys, pages)
    assert not stream.query(), "the put blocked its caller"
    put.result(60)
    worker.blank()
    worker.cache.get(keys, pages).result(60)
    assert worker.holds(kv, pages)


def test_a_get_waits_for_the_pages_earlier_use(attached, stream):
    worker, keys, pages, kv, refill = attached
    refill()
    worker.cache.put(keys, pages).result(60)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
        worker.blank()
        get = worker.cache.get(keys, pages)
    assert not stream.query(), "the get blocked its caller"
    get.result(60)
    torch.cuda.synchronize()
    assert worker.holds(kv, pages)


def test_nothing_waits_for_another_stream(attached, stream):
    worker, keys, pages, _, _ = attached
    with torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
    with torch.cuda.stream(torch.cuda.Stream()):
        worker.cache.put(keys, pages).result(60)
        worker.cache.get(keys, pages).result(60)
    assert not stream.query()
