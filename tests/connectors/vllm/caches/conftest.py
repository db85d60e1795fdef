import logging

import pytest

from kvd.connectors.common.logs import log
from tests.connectors.vllm.caches.families import FAMILIES
from tests.connectors.vllm.caches.ranks import Engine
from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.daemons import Daemon, free_port


@pytest.fixture(scope="session")
def large_daemon():
    with Daemon(pool_size="512MiB", peer_listen=f"127.0.0.1:{free_port()}") as running:
        yield running


@pytest.fixture
def start(large_daemon, name, tmp_path, monkeypatch):
    """Starts an engine of a family, or of one's name. Those of a test have the same weights."""
    monkeypatch.setenv("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE", "1")
    large_daemon.clear()

    def engine(family, role="kv_both", sibling=None, daemon=large_daemon, **args):
        connector = kvd_config(daemon.socket, role, revision=name)
        connector = multi_config(sibling, connector) if sibling else connector
        return Engine(FAMILIES.get(family, family), connector, tmp_path, **args)

    return engine


@pytest.fixture
def logged(caplog):
    """pytest's `caplog`, for the connector's log, which vLLM keeps from the root logger."""
    logger = logging.getLogger("kvd.connectors")
    with pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.INFO, logger.name):
        patch.setattr(log, "logger", logger)
        yield caplog
