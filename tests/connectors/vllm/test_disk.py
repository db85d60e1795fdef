"""Engines with a daemon that has a disk, and with no setting of their own for it."""

from kvd.v1 import kvd_pb2 as pb
from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.daemons import Daemon, wait_until


def flush(daemon):
    assert daemon.call("Flush", pb.FlushRequest(timeout=50)).unwritten_blocks == 0


def test_hits_come_from_disk_after_the_engine_and_the_daemon_were_killed(
    start_engine, prompt, tmp_path
):
    def all_at_once(driver, prompts):
        driver.forget()
        return driver.results(*map(driver.add, prompts))

    first, *burst = (prompt(600) for _ in range(7))
    with Daemon(disk_path=tmp_path, disk_size="256MiB") as daemon:
        with start_engine(kvd_config(daemon.socket)) as engine:
            computed = engine.run(first)
            hit_bytes = daemon.status().pool.stored_bytes
            for tokens in burst:
                engine.run(tokens, count=1)
            flush(daemon)
        assert computed[:2] == (greedy(first), 0)
        daemon.flags["pool_size"] = hit_bytes * 3  # leases may hold two hits, and part of a third
        daemon.restart()
        wait_until(lambda: not daemon.status().disk_loading, "the disk's index")
        with start_engine(kvd_config(daemon.socket)) as engine:
            with engine.counting(disk=512):
                assert engine.run(first)[:2] == (computed.tokens, 512)
            assert daemon.metric("kvd_path_bytes_total", op="pull", path="disk") == hit_bytes
            # Those that find the pool leased wait for room.
            with engine.counting(disk=512 * len(burst)):
                results = engine.call(all_at_once, burst)
        assert [result[:2] for result in results] == [(greedy(tokens), 512) for tokens in burst]
