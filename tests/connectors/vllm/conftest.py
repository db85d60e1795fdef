"""These tests run the real engine, in the environment that scripts/build-vllm.sh builds."""

import os
import sys
from pathlib import Path

import pytest

from kvd.bench.vllm.servers import CPU_ENVIRONMENT
from tests.connectors.vllm.engines import Engine, kvd_config

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # vLLM starts twice as fast with its bytecode
os.environ.update(CPU_ENVIRONMENT)
_paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(autouse=True)
def variables_are_read_anew():
    """An engine core in this process has vLLM remember its variables, for later tests too."""
    if envs := sys.modules.get("vllm.envs"):
        envs.disable_envs_cache()


@pytest.fixture(scope="session")
def start_engine(weights, tmp_path_factory):
    """An engine starts in the background. Its first call waits for it."""

    def start(connector, family="gqa", **args):
        log = tmp_path_factory.mktemp("engine") / "log"
        if family == "mla":  # vLLM's CPU kernel for RoPE misreads MLA's strided queries
            args["compilation_config"] = {"custom_ops": ["none"]}
        return Engine(args.pop("model", None) or weights(family), connector, log, **args)

    return start


@pytest.fixture(scope="session")
def plain(start_engine, daemon):
    """TP1 with pages of 128 tokens, on the shared daemon. Tests must not reset its connector."""
    with start_engine(kvd_config(daemon.socket)) as engine:
        yield engine


@pytest.fixture(scope="session")
def small_pages(start_engine, daemon):
    """Four pages to a key, and prefill in chunks that end inside pages."""
    with start_engine(
        kvd_config(daemon.socket), block_size=32, max_num_batched_tokens=200
    ) as engine:
        yield engine
