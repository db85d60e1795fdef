"""kvd leaves a nearly full GPU to its engine, on the stand-ins for torch and libcuda."""

import time
from contextlib import ExitStack

import pytest

import kvd
from kvd.client.paths import choice, headroom
from tests.copy.cuda.workers import filled, works
from tests.daemons import wait_until

MIB = 1 << 20


class Memory:
    """The stand-in device's, which this process shares with the daemons that it starts."""

    def __init__(self, folder, late):
        self._folder, self.free = folder, late.free_bytes
        self.leave(1 << 40)

    def leave(self, size):
        """The engine takes all the rest."""
        file = self._folder / "size"
        total = int(file.read_text()) - self.free() + size if file.exists() else size
        (self._folder / "next").write_text(str(total))
        (self._folder / "next").rename(file)
        (self._folder / "history").write_text(f"{size}\n")

    def least(self):
        """The least that has been free since then."""
        return min(map(int, (self._folder / "history").read_text().split()))


@pytest.fixture
def memory(tmp_path, monkeypatch, late):
    monkeypatch.setenv("STAND_IN_MEMORY", str(tmp_path))
    monkeypatch.setattr(headroom, "budgets", {})
    return Memory(tmp_path, late)


def test_a_nearly_full_gpu_is_staged_and_never_runs_out(
    memory, gpu, start_daemon, name, monkeypatch
):
    with start_daemon() as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        # The context and the buffers would fit into the first, but leave the engine too little.
        for path, free, least in [
            ("cuda-vmm", 1000, 980),
            ("cuda-ipc", 512, 490),
            ("cuda-vmm", 130, 127),
        ]:
            gpu.use(path)
            worker, *rest = filled(f"{name}{free}", 40)
            memory.leave(free * MIB)
            with worker.attach(client) as cache:
                assert cache.path == "staged" and f"{free} MiB free" in cache.path_reason
                assert works(cache, worker, *rest)
            assert memory.least() >= least * MIB
        assert daemon.count("context") == 0

        memory.leave(100 * MIB)
        with pytest.raises(kvd.Unavailable, match="too full to stage"):
            worker.attach(client)
        assert memory.least() == 100 * MIB

        # An older client does not check, so the daemon must give back what it took.
        monkeypatch.setattr(headroom, "check_room", lambda *_: None)
        memory.leave(700 * MIB)
        assert "leaves only" in worker.attach(client).path_reason
        assert daemon.count("context") == daemon.count("no-context") == 1
        assert memory.free() > 690 * MIB


def test_room_that_was_held_serves_every_daemon_and_pinning_waits_for_more(
    memory, gpu, start_daemon, name, tmp_path
):
    gpu.use("cuda-vmm")
    worker, *rest = filled(name)
    device = choice.device_of(worker.tensors[0])
    with ExitStack() as room:
        assert headroom.hold_room(str(tmp_path / "none.sock"), device, room) == 1024 * MIB
    with (
        start_daemon(steer=["hold-pinning"], pool_size="192MiB") as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        with ExitStack() as room:
            held = headroom.hold_room(daemon.socket, device, room)
            memory.leave(512 * MIB)
        assert memory.free() == 512 * MIB + held and daemon.count("context") == 0
        cache = worker.attach(client)
        assert cache.path == "cuda-vmm" and memory.least() >= 512 * MIB
        assert headroom.hold_room(daemon.socket, device, room) == 192 * MIB // 512  # page tables

        # Here a chunk costs the GPU its own 64 MiB.
        memory.leave(300 * MIB)
        daemon.steer("costly-pinning")
        daemon.let_go("hold-pinning")
        wait_until(lambda: "pinning waits" in daemon.log)
        assert daemon.metric("kvd_cuda_pinned_bytes") == 64 * MIB and works(cache, worker, *rest)
        with worker.attach(client) as second:
            assert second.path == "cuda-vmm"
        memory.leave(400 * MIB)
        daemon.wait_pinned()
        assert "272 MiB free" in daemon.log

        daemon.let_go("costly-pinning")
        daemon.restart()
        wait_until(lambda: daemon.status().workers, "the worker to attach again")
        assert cache.path == "cuda-vmm" and works(cache, worker, *rest)


@pytest.mark.parametrize(("steer", "pinned"), [(["costly-pinning"], 128), ([], 256)])
def test_pins_stay_within_what_an_engine_held_before_the_daemon_came(
    memory, gpu, start_daemon, name, tmp_path, monkeypatch, steer, pinned
):
    """It holds a context's 640 MiB, and the page tables of one chunk and a half."""
    monkeypatch.setattr(headroom, "_USUAL_NEED", 640 * MIB + 96 * MIB // 512)
    gpu.use("cuda-vmm")
    worker, *rest = filled(name)
    with ExitStack() as room:
        headroom.hold_room(str(tmp_path / "none.sock"), choice.device_of(worker.tensors[0]), room)
    with (
        start_daemon(steer=steer, pool_size="256MiB", cuda_mover="dma") as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        cache = worker.attach(client)
        wait_until(lambda: "restart the engine" in daemon.log or "pinned the pool" in daemon.log)
        assert daemon.metric("kvd_cuda_pinned_bytes") == pinned * MIB
        assert works(cache, worker, *rest)


def test_a_daemon_that_needs_more_than_was_held_is_staged(memory, gpu, start_daemon, name):
    worker, *_ = filled(name)
    headroom.budgets[choice.device_of(worker.tensors[0]).uuid()] = 700 * MIB
    with start_daemon() as daemon, kvd.connect(daemon.socket, timeout=60) as client:
        assert "has left it 700 MiB" in worker.attach(client).path_reason


def test_pinning_leaves_a_sleeping_engine_its_memory(memory, gpu, start_daemon, name):
    gpu.use("cuda-vmm")
    worker, *_ = filled(name)
    steer = ["hold-pinning", "costly-pinning"]
    with (
        start_daemon(steer=steer, pool_size="192MiB", cuda_mover="dma") as daemon,
        kvd.connect(daemon.socket, timeout=60) as client,
    ):
        with worker.attach(client):
            memory.leave(300 * MIB)
            daemon.let_go("hold-pinning")
            wait_until(lambda: "pinning waits" in daemon.log)
        memory.leave(4096 * MIB)
        time.sleep(2.5)  # it looks each second
        assert memory.free() == 4096 * MIB
        worker.attach(client)
        daemon.wait_pinned()
