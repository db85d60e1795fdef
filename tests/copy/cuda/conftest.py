import functools
from contextlib import closing

import pytest

import kvd
from tests.copy.cuda import stand_in
from tests.copy.cuda.gpus import StandInGpu
from tests.copy.cuda.late_torch import LateTorch


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    stand_in.build(folder)
    return folder


@pytest.fixture(scope="session")
def start_daemon(libraries):
    """Starts a daemon on the stand-in."""
    return functools.partial(stand_in.StandInDaemon, libraries)


@pytest.fixture
def late(monkeypatch, libraries, request):
    """Makes the oracle's shared workers CUDA ones, or of the kind that the parameter names."""
    kind = getattr(request, "param", "cuda")
    installed = LateTorch(monkeypatch, libraries / "13.0/libcuda.so.1", kind)
    yield installed
    installed.close()


@pytest.fixture
def gpu(monkeypatch, late):
    with closing(StandInGpu(monkeypatch, late)) as one:
        yield one


@pytest.fixture(scope="session")
def cuda_daemon(start_daemon):
    """For the tests that do not harm it."""
    with start_daemon(pool_size="256MiB") as running:
        yield running
        assert running.process.poll() is None, running.log
        for trouble in ("Traceback", "no copy kernel", "wrong bytes"):
            assert trouble not in running.log, running.log


@pytest.fixture
def cuda_client(cuda_daemon, gpu):
    """It is closed before the memory that it has attached is freed."""
    with kvd.connect(cuda_daemon.socket, timeout=60) as connected:
        yield connected
