"""Dynamo's real indexer listens to two real engines, each with a daemon that has a disk."""

import tempfile
from contextlib import ExitStack
from functools import partial

import pytest
from vllm.lora.request import LoRARequest

from kvd.v1 import kvd_pb2 as pb
from tests.connectors.routers import LossyWatches
from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.connectors.vllm.keys.test_adapters import train
from tests.connectors.vllm.models import greedy
from tests.connectors.vllm.routers.dynamo import SALT, Indexer
from tests.connectors.vllm.routers.listener import Listener, flood
from tests.daemons import Daemon, wait_until

PAGE = 32
# So small that one prompt pushes all others out of the engine's own cache, which would hide kvd's.
ENGINE = {"block_size": PAGE, "num_gpu_blocks_override": 33, "max_model_len": 1024}
ENGINE |= {"enable_lora": True, "max_loras": 1}


class Node(Listener):
    """An engine and its daemon, as instance `number` of the indexer."""

    def __init__(self, engine, daemon, indexer, number, endpoint, prompt):
        super().__init__(engine, daemon, PAGE)
        self._query, self._prompt = partial(indexer.query, number), prompt
        indexer.post("register", instance_id=number, endpoint=endpoint, block_size=PAGE)
        # ZMQ drops what is published before its subscriber has joined.
        wait_until(lambda: self._query(self.serve(prompt(100)))[0], "the indexer to listen")

    def serve(self, tokens, salt=None, lora=None):
        extra = {"cache_salt": salt} if salt else {}
        self.result = self.engine.run_warm(tokens, count=1, lora=lora, **extra)
        return self.last(tokens, salt, lora and lora.lora_name)

    def push_out(self):
        self.serve(self._prompt(1022))

    def flush(self):
        assert not self.daemon.call("Flush", pb.FlushRequest()).unwritten_blocks

    def shows(self, prompt, cpu, disk):
        """The indexer comes to these numbers, and the daemon has them too. It pulls the prompt."""
        seen = []

        def is_there():
            seen[:] = self.view(prompt), self._query(prompt)
            return seen == [(cpu, disk), (0, cpu, disk)]

        try:
            wait_until(is_there)
        except AssertionError as error:
            raise AssertionError(f"wanted {cpu} and {disk}; the routers have {seen}") from error
        assert (self.lookup(prompt), self.pull(prompt)) == (cpu, disk)
        if disk > cpu:
            self.shows(prompt, disk, disk)


@pytest.fixture
def nodes(start_engine, tmp_path, prompt):
    with ExitStack() as stack:
        sockets = stack.enter_context(tempfile.TemporaryDirectory())  # a short path
        indexer, started = stack.enter_context(Indexer(tmp_path / "indexer")), []
        for number, wrap in enumerate([dict, multi_config]):
            disk = {"disk_path": tmp_path / f"disk{number}", "disk_write_limit": "off"}
            pool = {"pool_file": tmp_path / f"pool{number}", "pool_size": "32MiB"}
            daemon = stack.enter_context(Daemon(**pool, **disk, disk_size="256MiB"))
            endpoint = f"ipc://{sockets}/{number}"
            events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
            config = wrap(kvd_config(daemon.socket))
            engine = stack.enter_context(start_engine(config, kv_events_config=events, **ENGINE))
            started.append((engine, daemon, indexer, number, endpoint, prompt))
        yield [Node(*args) for args in started]


def test_the_indexer_sees_what_each_daemon_holds(nodes, start_engine, prompt, tmp_path):
    one, two = nodes
    lora = LoRARequest("tuned", 1, str(train(tmp_path / "tuned", 0)))
    tokens = prompt(400)
    # The rest of the salted prompt is then told apart from its first page, which has the salt.
    one.serve(tokens[:130], salt=f"{SALT}pepper")
    one.flush(), one.push_out()
    plain, salted, tuned = prompts = [
        one.serve(tokens),
        one.serve(tokens[:300], salt=f"{SALT}pepper"),
        one.serve(tokens[:200], lora=lora),
    ]
    other = two.serve(prompt(400))
    for node in nodes:
        node.push_out(), node.flush()
    for stored, count in zip(prompts, (384, 256, 128), strict=True):
        one.shows(stored, count, count)
        two.shows(stored, 0, 0)
    one.shows(other, 0, 0), two.shows(other, 384, 384)

    # Evictions leave the disk's copies, from which an engine loads.
    flood(one.daemon)
    one.shows(salted, 0, 256), one.shows(tuned, 0, 128)
    one.serve(tokens)
    assert one.result[:2] == (greedy(tokens, 1), 384)
    one.push_out()
    one.shows(plain, 384, 384)

    # An adapter that has other weights under its name.
    retrained = LoRARequest("tuned", 2, str(train(tmp_path / "retrained", 1)))
    one.serve(prompt(200), lora=retrained)
    wait_until(lambda: one.view(tuned) == (0, 0))

    # A restart with the pool, and one without.
    one.daemon.stop()
    one.daemon.start()
    one.shows(plain, 384, 384)
    one.daemon.stop()
    one.daemon.flags["pool_file"].unlink()
    one.daemon.start()
    one.shows(plain, 0, 384)

    # Lost events. The connector's next watch is a lossy one.
    two.engine.call(lambda driver: setattr(driver, "watches", LossyWatches()))
    two.daemon.stop()
    wait_until(lambda: two.view(other) == (0, 0))
    two.daemon.start()
    two.shows(other, 384, 384)
    two.engine.call(lambda driver: driver.watches.lose())
    two.remove(other.keys[1:])
    assert two.view(other) == (384, 384)
    two.engine.call(lambda driver: driver.watches.tell())
    two.shows(other, 128, 128)

    # vLLM's reset of its own cache, and a clear of kvd's.
    one.engine.forget()
    one.shows(salted, 0, 256)
    one.daemon.clear()
    one.shows(plain, 0, 0), one.shows(salted, 0, 0), two.shows(other, 128, 128)

    # Another engine on the node stores one prompt that this one has used, and one that it has not.
    with start_engine(kvd_config(one.daemon.socket), enable_lora=True, max_loras=1) as neighbour:
        neighbour.run(tokens), neighbour.run(other.tokens)
    one.shows(plain, 384, 384)
    assert (one.view(other), one.lookup(other)) == ((0, 0), 384)
    one.serve(other.tokens)
    assert one.result.loaded == 384
    one.push_out()
    one.shows(other, 384, 384)
