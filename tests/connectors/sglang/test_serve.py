"""`sglang serve` as the manual has it: one flag, and the daemon's socket."""

from kvd.bench.scrape import scrape
from kvd.bench.sglang.servers import KVD, Server, kvd_environment
from tests.connectors.vllm.models import greedy
from tests.daemons import wait_until


def test_a_server_reports_its_hits(plain, weights, daemon, prompt, tmp_path):
    flags = [KVD, "--max-total-tokens=4096", "--enable-metrics"]
    env = kvd_environment(daemon.socket, timeout=30)
    with Server(weights("gqa"), tmp_path / "log", flags, env) as server:
        plain.run(tokens := prompt())
        before = daemon.metric("kvd_hit_tokens_total")
        reply = server.ready().complete(tokens, 8)
        assert (reply["output_ids"], reply["meta_info"]["cached_tokens"]) == (greedy(tokens), 512)
        assert reply["meta_info"]["cached_tokens_details"]["storage_backend"] == "kvd"
        labels = {"cache_source": "storage"}
        assert scrape(server.url, "sglang:cached_tokens_total", labels, 60) == 512
        wait_until(lambda: daemon.metric("kvd_hit_tokens_total") >= before + 512, "the report")
        wait_until(lambda: scrape(server.url, "sglang:kvd_daemon_up", {}, 60) == 1, "the gauge")
