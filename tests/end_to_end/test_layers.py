"""Workers that put a layer at a time, and wait for each."""

import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kvd
from tests.daemons import Daemon, wait_until
from tests.oracle import Worker, all_read, deployment, draw_deployment, keys_and_tail, whole_kv


def model_of(name, layers=4, **change):
    shape = {"block_tokens": 16, "kv_heads": 4, "head_dim": 16, "dtype": torch.float32} | change
    return kvd.Model(name, layers=layers, **shape)


def put_by_layer(client, worker, kv, seed):
    """Each layer is there only during its own put."""
    rng, (keys, tail) = random.Random(seed), keys_and_tail(worker.model, kv.shape[2])
    pages, waiting = worker.pick_pages(kv.shape[2], seed), worker.layers[:]
    rng.shuffle(waiting)
    with worker.attach(client) as cache:
        while waiting:
            layers = [waiting.pop() for _ in range(min(rng.choice([1, 1, 3]), len(waiting)))]
            worker.blank()
            worker.fill(kv, pages, layers)
            cache.put(keys, pages, layers=layers, tail=tail).result(60)


@pytest.mark.parametrize("seed", range(12))
def test_any_deployment_reads_what_any_other_put_by_layer(client, name, seed):
    rng = random.Random(seed)
    heads, dim = rng.choice([1, 2, 4]), rng.choice([3, 32])
    model = model_of(name, rng.choice([6, 9]), block_tokens=24, kv_heads=heads, head_dim=dim)
    kv = whole_kv(len(model.groups["default"].layers), rng.choice([96, 96, 77]), heads, dim)
    writers = draw_deployment(rng, model, memories=["shared"])
    with ThreadPoolExecutor(len(writers)) as ranks:
        list(ranks.map(lambda worker: put_by_layer(client, worker, kv, seed), writers))
    assert all_read(client, draw_deployment(rng, model), kv)


@pytest.mark.parametrize(("layers", "dim"), [(70, 16), (3, 2048)], ids=["pieces", "threads"])
def test_several_pieces_and_several_threads(client, name, layers, dim):
    model, kv = model_of(name, layers, head_dim=dim), whole_kv(layers, 48, 4, dim)
    put_by_layer(client, Worker(model, page_count=3), kv, 0)
    assert all_read(client, deployment(model, tp=2, page_count=3), kv)


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_arguments_that_change_in_place_are_seen(client, name, kind):
    model, kv = model_of(name), whole_kv(4, 32, 4, 16)
    worker, keys, pages = Worker(model), model.keys(range(32)), kind([0, 1])
    cache = worker.attach(client)
    for layer, places in enumerate([[0, 1], [0, 1], [0, 5], [5, 0]]):
        pages[0], pages[1] = places
        if layer == 3:
            keys.reverse()
        worker.blank()
        worker.fill(kv, places[::-1] if layer == 3 else places, [layer])
        cache.put(keys, pages, layers=[layer]).result(60)
    assert all_read(client, [Worker(model)], kv)


def test_gets_between_the_puts_see_each_layer_and_stay_gets(client, name):
    model, kv = model_of(name), whole_kv(4, 32, 4, 16)
    worker, keys = Worker(model), model.keys(range(32))
    cache = worker.attach(client)
    for layer in range(4):
        worker.fill(kv, [2, 7])
        cache.put(keys, [2, 7], layers=[layer]).result(60)
        if layer % 2:
            worker.blank()
            for earlier in range(layer + 1):
                cache.get(keys, [2, 7], layers=[earlier]).result(60)
            assert worker.holds(kv, [2, 7], range(layer + 1))


def test_a_layer_after_a_removal_is_stored_anew(client, name):
    model, kv = model_of(name), whole_kv(4, 32, 4, 16)
    worker, keys = Worker(model), model.keys(range(32))
    worker.fill(kv, [0, 1])
    cache = worker.attach(client)
    for layer in [0, 1, None, 2, 3, 0, 1]:
        assert not client.lookup(model, keys)
        if layer is None:
            client.remove(model, keys[:1])
        else:
            cache.put(keys, [0, 1], layers=[layer]).result(60)
    assert all_read(client, [Worker(model)], kv)


def test_blocks_that_were_left_unfinished_make_room_and_a_restart_is_survived(name):
    model, kv = model_of(name, head_dim=512), whole_kv(4, 32, 4, 512)
    worker, keys = Worker(model), model.keys(range(32))
    worker.fill(kv, [0, 1])
    with Daemon(pool_size="4MiB") as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        cache = worker.attach(client)
        for layer in (0, 1):
            cache.put(keys, [0, 1], layers=[layer]).result(60)
        Worker(model).attach(client).put([b"a", b"b", b"c", b"d"], range(4)).result(60)
        daemon.restart()
        while cache.put(keys, [0, 1], layers=[2]).exception(60):
            pass
        for layer in (3, 0, 1):
            cache.put(keys, [0, 1], layers=[layer]).result(60)
        with kvd.connect(daemon.socket, timeout=60) as reader:
            assert all_read(reader, [Worker(model)], kv)


def test_a_callback_never_runs_on_the_thread_that_waits(daemon, client, name):
    cache, threads = Worker(model_of(name)).attach(client), []
    daemon.pause()
    try:
        future = cache.put([b"k"], [0])
        future.add_done_callback(lambda _: threads.append(threading.current_thread()))
    finally:
        daemon.resume()
    future.result(60)
    cache.close()
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_a_wait_that_a_signal_interrupts_loses_no_reply(client, name):
    cache, rng, is_waiting = Worker(model_of(name)).attach(client), random.Random(0), False

    def interrupt(_, frame):
        # The standard library's own locks are not safe from this, so only kvd's lines are tried.
        if is_waiting and "/kvd/client/" in frame.f_code.co_filename:
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGPROF, interrupt)
    main = threading.get_ident()
    try:
        for _ in range(300):
            future = cache.put([b"k"], [0])
            timer = threading.Timer(rng.random() / 2e3, signal.pthread_kill, [main, signal.SIGPROF])
            timer.start()
            try:
                is_waiting = True
                future.result(60)
            except KeyboardInterrupt:
                pass
            is_waiting = False
            timer.join()
            assert future.exception(60) is None
    finally:
        signal.signal(signal.SIGPROF, earlier)
    cache.close()


@pytest.mark.parametrize("closes", [False, True])
def test_a_signal_handler_can_use_the_cache_and_raise(daemon, client, name, monkeypatch, closes):
    monkeypatch.setattr("kvd.client.inbox.READ_SECONDS", 60)
    cache, ended = Worker(model_of(name)).attach(client), []
    inbox, main = cache._path._attachment._session.stream._inbox, threading.get_ident()

    def interrupt():
        wait_until(lambda: not inbox.awaited and not inbox._reading.locked())
        signal.pthread_kill(main, signal.SIGPROF)

    def handle(*_):
        daemon.resume()
        ended.append(future.exception(60))
        ended.append(cache.close() if closes else cache.put([b"l"], [1]).result(60))
        raise TimeoutError("the alarm")  # an OSError, but not the socket's

    earlier = signal.signal(signal.SIGPROF, handle)
    daemon.pause()
    try:
        future = cache.put([b"k"], [0])
        with ThreadPoolExecutor(1) as other, pytest.raises(TimeoutError, match="the alarm"):
            other.submit(interrupt)
            future.result()
    finally:
        daemon.resume()
        signal.signal(signal.SIGPROF, earlier)
    assert ended == [None, None]
    cache.close()
