"""These tests run the real engine, in the environment that scripts/build-sglang.sh builds."""

import os
from pathlib import Path

import pytest

from kvd.bench.sglang.servers import CPU_ENVIRONMENT
from tests.connectors.sglang import cpu_layers
from tests.connectors.sglang.engines import Engine

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(CPU_ENVIRONMENT)
# An idle scheduler then stops at any slot that is lost, and at any lock that is left.
os.environ["SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE"] = "1"
os.environ["SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK"] = "1"
_paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

LAYERS = {"window": cpu_layers.windows, "mamba": cpu_layers.mamba, "mla": cpu_layers.latents}


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def start_engine(weights, daemon, tmp_path_factory):
    """An engine starts in the background. Its first call waits for it."""

    def start(family="gqa", settings=(), **args):
        log = tmp_path_factory.mktemp("engine") / "log"
        settings = None if settings is None else {"socket": daemon.socket} | dict(settings)
        args.setdefault("prepare", LAYERS.get(family))
        return Engine(args.pop("model", None) or weights(family), settings, log, **args)

    return start


@pytest.fixture(scope="session")
def plain(start_engine):
    """TP1 with pages of one token, on the shared daemon. Tests must not change its weights."""
    with start_engine() as engine:
        yield engine
