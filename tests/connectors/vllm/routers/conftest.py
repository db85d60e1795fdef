import pytest

from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.routers.listener import EVENTS, Listener
from tests.connectors.vllm.simulator import PAGE, Server
from tests.daemons import Daemon


@pytest.fixture(scope="session")
def simulate(start_engine):
    """Starts an engine around the simulated model, with two pages to a key."""

    def start(daemon, family="gqa", **args):
        config = kvd_config(daemon.socket, block_tokens=2 * PAGE, timeout=3)
        worker = "tests.connectors.vllm.simulator.Model"
        args |= {"worker_cls": worker, "block_size": PAGE, "kv_events_config": EVENTS}
        return start_engine(config, family, max_num_batched_tokens=200, **args)

    return start


@pytest.fixture(scope="session")
def started_node(simulate, tmp_path_factory):
    pool = tmp_path_factory.mktemp("pool") / "pool"
    with (
        Daemon(pool_size="16MiB", pool_file=pool) as daemon,
        simulate(daemon, num_gpu_blocks_override=65, max_model_len=1024) as engine,
    ):
        engine.call(Server.run, lambda _: None)
        yield Listener(engine, daemon, PAGE)
        log = engine.log.read_text()
        assert "Exception in thread" not in log and "kvd: unexpected error" not in log


@pytest.fixture
def node(started_node):
    """A simulated engine, whose daemon is empty."""
    started_node.daemon.clear()
    return started_node
