"""What follows when CUDA fails or a process dies, on the stand-ins for torch and libcuda."""

import socket

import pytest

import kvd
from tests.copy.cuda.workers import filled, works
from tests.daemons import wait_until

pytestmark = pytest.mark.usefixtures("late")


def test_every_failure_to_attach_ends_on_the_staged_path(start_daemon, late, name, caplog):
    # In this order, the first five find the daemon without a context, and leave it so.
    causes = {
        "unexportable": "expandable_segments",
        "cuInit": "cuInit failed",
        "one-gpu": "does not see GPU-00000000",
        "cuIpcOpenMemHandle_v2": "cuIpcOpenMemHandle_v2 failed",
        "cuMemAlloc_v2": "cuMemAlloc_v2 failed",
        "other-memory": "read other bytes",
    }
    with start_daemon() as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        for cause, reason in causes.items():
            assert daemon.count("context") == daemon.count("no-context")
            late.exportable = cause != "unexportable"
            daemon.steer(cause)
            worker, *rest = filled(name + cause)
            with worker.attach(client) as cache:
                assert cache.path == "staged"
                assert reason in caplog.records[-1].message and reason in daemon.log
                assert daemon.metric("kvd_cuda_fallback_workers") == 1
                assert daemon.count("close") == daemon.count("open")
                assert works(cache, worker, *rest)
            (daemon.controls / cause).unlink(missing_ok=True)
        assert worker.attach(client).path == "cuda-ipc"
        assert daemon.metric("kvd_cuda_fallback_workers") == 0


@pytest.mark.parametrize(
    ("cause", "logged"),
    [("bad-kernel", "gives wrong bytes"), ("no-compiler", "no copy kernel")],
)
def test_dma_serves_without_a_sound_kernel_a_pinned_pool_or_batches(
    start_daemon, tmp_path, name, cause, logged
):
    (tmp_path / "triton.py").write_text("raise ImportError('broken')")
    broken = {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    env, steer = (
        broken if cause == "no-compiler" else {},
        [cause, "cuMemHostRegister_v2", "no-batches"],
    )
    with (
        start_daemon(steer=steer, env=env, cuda_mover="kernel") as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        worker, *rest = filled(name, layout="BHKND")
        cache = worker.attach(client)
        wait_until(lambda: "are pinned (" in daemon.log, "the warning")
        assert cache.path == "cuda-ipc" and logged in daemon.log and "one by one" in daemon.log
        before = daemon.moved()
        assert works(cache, worker, *rest)
        assert [route for route, size in daemon.moved().items() if size != before[route]] == [
            "dma-bounce"
        ]


@pytest.mark.parametrize(
    "call", ["cuLaunchKernel", "cuMemcpyBatchAsync_v2", "cuEventRecord", "cuEventSynchronize"]
)
def test_an_error_commits_nothing_and_the_next_put_works(cuda_daemon, cuda_client, name, call):
    ranks = 4 if call == "cuLaunchKernel" else 1  # runs of 8 KiB take the kernel
    worker, keys, pages, kv = filled(name, shard=kvd.Shard(tp=(0, ranks)))
    cache, errors = worker.attach(cuda_client), cuda_daemon.metric("kvd_cuda_errors_total")
    cuda_daemon.steer(call)
    with pytest.raises(kvd.Unavailable, match=call):
        cache.put(keys, pages).result(60)
    assert cuda_client.lookup(worker.model, keys, shard=worker.shard) == 0
    assert cuda_daemon.status().pool.reserved_bytes == 0
    assert cuda_daemon.metric("kvd_cuda_errors_total") == errors + 1
    assert works(cache, worker, keys, pages, kv)


def test_a_failed_get_ends_only_when_its_copies_have(cuda_daemon, cuda_client, name):
    worker, keys, pages, _ = filled(name)
    cache, drains = worker.attach(cuda_client), cuda_daemon.count("drain")
    cache.put(keys, pages).result(60)
    cuda_daemon.steer("hold", "cuEventRecord")
    try:
        get = cache.get(keys, pages)
        wait_until(lambda: cuda_daemon.count("drain") > drains, "the daemon to wait for its stream")
        assert not get.done()
    finally:
        cuda_daemon.let_go("hold")
    assert isinstance(get.exception(60), kvd.Unavailable)


def test_a_spoilt_context_ends_the_daemon_and_the_next_one_serves(start_daemon, name):
    with start_daemon() as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        worker, keys, pages, kv = filled(name)
        cache = worker.attach(client)
        daemon.steer("spoil")
        assert isinstance(cache.put(keys, pages).exception(60), kvd.Unavailable)
        assert daemon.process.wait(60) == 1
        assert "CUDA_ERROR_ILLEGAL_ADDRESS" in daemon.log
        daemon.let_go("spoil")
        daemon.start()
        wait_until(lambda: daemon.status().workers, "the worker to attach again")
        assert works(cache, worker, keys, pages, kv)
        assert [attached.path for attached in daemon.status().workers] == ["cuda-ipc"]


def test_a_dead_workers_memory_is_let_go_once_its_copies_have_run(cuda_daemon, cuda_client, name):
    """The stand-in aborts if a copy runs after its memory was closed."""
    worker, keys, pages, _ = filled(name)
    cache = worker.attach(cuda_client)
    waits, opened = cuda_daemon.count("wait"), cuda_daemon.count("open")
    cuda_daemon.steer("hold")
    try:
        put = cache.put(keys, pages)
        wait_until(lambda: cuda_daemon.count("wait") > waits, "the copy to be queued")
        # All that the daemon sees of a worker's death.
        cache._path._attachment._session.fd_socket.shutdown(socket.SHUT_WR)
        wait_until(lambda: not cuda_daemon.status().workers, "the daemon to notice")
        assert cuda_daemon.count("close") == opened - 3
    finally:
        cuda_daemon.let_go("hold")
    wait_until(lambda: cuda_daemon.count("close") >= opened, "the memory to be closed")
    assert cuda_client.lookup(worker.model, keys) == 0
    assert isinstance(put.exception(60), kvd.Unavailable)
