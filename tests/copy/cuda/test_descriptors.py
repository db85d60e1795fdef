"""The VMM path's failures, on the stand-ins for torch and libcuda."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvd
from kvd.client import attachment
from kvd.client.paths import exports
from kvd.system import vmm
from kvd.v1 import kvd_pb2 as pb
from tests.copy.cuda.gpus import gpu_descriptors
from tests.copy.cuda.workers import filled, works
from tests.daemons import wait_until


@pytest.fixture
def leaks_nothing(gpu, late, cuda_daemon):
    """Gives a check of both processes, against how they are now."""
    gpu.use("cuda-vmm")

    def counts():
        # The test's own reservations have two allocations each.
        own = late.vmm_objects() - 5 * len(gpu.reservations)
        fds = gpu_descriptors(os.getpid()) - 2 * len(gpu.reservations)
        pairs = [("import", "release"), ("map", "unmap"), ("reserve", "unreserve")]
        open_ones = [cuda_daemon.count(do) - cuda_daemon.count(undo) for do, undo in pairs]
        return own, fds, gpu_descriptors(cuda_daemon.process.pid), open_ones

    before = counts()
    return lambda: counts() == before


@pytest.mark.parametrize(
    "call", ["cuMemAddressReserve", "cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"]
)
def test_a_failed_import_stages_and_leaks_nothing(
    leaks_nothing, cuda_daemon, cuda_client, name, call
):
    worker, *rest = filled(name)
    cuda_daemon.steer(call)
    with worker.attach(cuda_client) as cache:
        assert cache.path == "staged" and call in cache.path_reason
        assert leaks_nothing() and works(cache, worker, *rest)


def test_a_worker_keeps_no_descriptor_while_it_is_attached(leaks_nothing, gpu, cuda_client, name):
    worker, *_ = filled(name)
    before = gpu_descriptors(os.getpid())
    with worker.attach(cuda_client):
        assert gpu_descriptors(os.getpid()) == before + 1  # the stand-in's own, for the scratch
    assert leaks_nothing()


def last(request):
    return request.memories[-1].vmm.allocations[-1]


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda r: setattr(last(r), "size", last(r).size + (2 << 20)), "cuMemMap failed"),
        (lambda r: setattr(last(r), "size", last(r).size + 1), "whole allocations"),
        (lambda r: setattr(last(r), "size", 2**64 - (2 << 20)), "sizes of descriptors"),
        (lambda r: setattr(last(r), "fd", 99), "descriptors that were sent"),
        (lambda r: r.memories.add(memfd=0), "of one kind"),
        (lambda r: setattr(r.memories[0].vmm, "device", b"\x11" * 16), "one GPU"),
        (lambda r: r.memories[0].vmm.allocations.extend([last(r)] * 2048), "over the limit"),
        (lambda r: setattr(r.tensors[0], "offset", 4 << 20), "a tensor ends at byte"),
    ],
)
def test_a_wrong_description_is_refused(leaks_nothing, cuda_client, name, monkeypatch, spoil, said):
    by_descriptors = exports.by_descriptors

    def spoilt(*arguments):
        export = by_descriptors(*arguments)
        spoil(export.request)
        return export

    monkeypatch.setattr(exports, "by_descriptors", spoilt)
    with filled(name)[0].attach(cuda_client) as cache:
        assert cache.path == "staged" and said in cache.path_reason
    assert leaks_nothing()


def test_a_character_device_reaches_the_driver(leaks_nothing, cuda_client, name, monkeypatch):
    """A real driver's descriptors are of that kind, and the stand-in's are not."""
    monkeypatch.setattr(vmm, "export", lambda address: os.open("/dev/null", os.O_RDWR))
    assert (
        "cuMemImportFromShareableHandle failed" in filled(name)[0].attach(cuda_client).path_reason
    )


@pytest.mark.parametrize(("memory", "path"), [("cuda-vmm", "staged"), ("cuda-ipc", "cuda-ipc")])
def test_a_daemon_from_before_descriptors(gpu, cuda_client, name, monkeypatch, memory, path):
    """It lacks GpuNeeds, and would hang up on a character device."""
    connect = attachment.Connection

    def older(*arguments):
        connection = connect(*arguments)
        connection.stub.GpuNeeds = connection._channel.unary_unary(
            "/kvd.v1.Kvd/Unknown", pb.GpuNeedsRequest.SerializeToString
        )
        return connection

    gpu.use(memory)
    monkeypatch.setattr(attachment, "Connection", older)
    monkeypatch.setattr(vmm, "export", lambda address: pytest.fail("it was sent a descriptor"))
    worker, *rest = filled(name)
    with worker.attach(cuda_client) as cache:
        assert cache.path == path and works(cache, worker, *rest)
        assert ("upgrade" in cache.path_reason) == (path == "staged")


def test_a_later_daemon_that_refuses_is_asked_a_few_times_and_then_staged(
    gpu, start_daemon, name, monkeypatch, caplog
):
    gpu.use("cuda-ipc")
    monkeypatch.setattr(attachment, "_BACK_OFF_SECONDS", (0.3, 0.3, 0.3))
    with start_daemon(cuda_mover="dma") as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        worker, keys, pages, kv = filled(name)
        cache = worker.attach(client)
        daemon.steer("other-memory")
        daemon.restart()

        def is_served():  # requests fail at once meanwhile, and hasten no try
            error = cache.put(keys, pages).exception(60)
            assert error is None or isinstance(error, kvd.Unavailable)
            return not error

        wait_until(is_served, "the cache to be staged")
        assert cache.path == "staged" and "other bytes" in cache.path_reason
        assert daemon.count("close") == 3 * 3  # three tries, of three handles each
        assert [m.count("other bytes") for m in caplog.messages] == [0, 1, 1]
        assert daemon.metric("kvd_cuda_fallback_workers") == 1
        assert works(cache, worker, keys, pages, kv)
        cache.close()
        assert not daemon.status().workers


def test_the_watchdog_sees_a_close_that_hangs(gpu, start_daemon, name):
    with (
        start_daemon(cuda_mover="dma", stall_timeout=2) as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        gpu.use("cuda-vmm")
        cache = filled(name)[0].attach(client)
        daemon.steer("hold-closing")
        # As if the client's timeout had passed.
        cache._path._attachment._session.connection.timeout = 0.1
        with ThreadPoolExecutor() as threads:
            closed = threads.submit(cache.close)
            try:
                wait_until(lambda: "a CUDA close or a copy has been stuck" in daemon.log)
                assert not closed.done(), "the worker was told that its memory is free"
            finally:
                daemon.let_go("hold-closing")
        wait_until(lambda: "healthy again" in daemon.log)
