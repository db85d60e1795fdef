"""Hits from the daemon's disk, and from another node."""

from kvd.bench.ports import free_port
from kvd.v1 import kvd_pb2 as pb
from tests.connectors.vllm.models import greedy
from tests.daemons import Daemon, wait_until
from tests.peer.directory.servers import Server as Directory


def test_hits_take_turns_to_come_from_disk_after_a_kill(start_engine, prompt, tmp_path):
    def be_patient():
        from kvd.connectors.sglang import loads

        loads.PATIENCE = 300

    prompts = [prompt(520) for _ in range(6)]  # the pool holds two of them
    with Daemon(pool_size="8MiB", disk_path=tmp_path, disk_size="256MiB") as daemon:
        with start_engine(settings={"socket": daemon.socket}) as engine:
            for tokens in prompts:
                engine.run(tokens, count=1)
                assert daemon.call("Flush", pb.FlushRequest(timeout=50)).unwritten_blocks == 0
        daemon.restart()
        wait_until(lambda: not daemon.status().disk_loading, "the disk's index")
        settings = {"socket": daemon.socket}
        with start_engine(settings=settings, page_size=16, prepare=be_patient) as engine:
            results = engine.run_all(prompts, count=2)
        assert results == [(greedy(tokens, 2), 512, 512) for tokens in prompts]
        assert daemon.metric("kvd_path_bytes_total", op="pull", path="disk") > 0


def test_a_hit_comes_from_another_node(start_engine, prompt):
    def peer():
        return Daemon(peer_listen=f"127.0.0.1:{free_port()}", directory=directory.url)

    with (
        Directory() as directory,
        peer() as here,
        peer() as there,
        start_engine(settings={"socket": here.socket}) as writer,
        start_engine(settings={"socket": there.socket}, page_size=16) as reader,
    ):
        writer.run(tokens := prompt(), count=1)
        # Hints are published in order, so once a later prompt hits, the first is known.
        wait_until(lambda: writer.run(last := prompt(200)) and reader.run(last).loaded)
        assert reader.run(tokens) == (greedy(tokens), 512, 512)
        assert there.metric("kvd_transfer_bytes_total", op="pull") > 0
