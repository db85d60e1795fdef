"""Engines on several nodes, each of which is a daemon here, and beside NixlConnector."""

import contextlib

import pytest

from kvd.bench.ports import free_port
from kvd.bench.vllm.servers import Server
from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.connectors.vllm.models import greedy
from tests.connectors.vllm.scheduler.test_handoff import PREFILL, check_handoff, decoded
from tests.connectors.vllm.test_gate import check, write
from tests.daemons import Daemon, wait_until
from tests.peer.directory.servers import Server as Directory


def peer(**flags):
    return Daemon(peer_listen=f"127.0.0.1:{free_port()}", **flags)


@pytest.fixture
def spanning(start_engine, weights, tmp_path):
    """A PP2 engine whose second stage is a `vllm serve --headless`, with a daemon of its own."""

    @contextlib.contextmanager
    def start(role, first, second):
        config = kvd_config("", role)
        del config["kv_connector_extra_config"]["socket"]
        shared = {"pipeline_parallel_size": 2, "nnodes": 2, "master_port": free_port()}
        shared |= {"max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in shared.items()]
        flags += ["--headless", "--node-rank=1", "--dtype=float32", "--enforce-eager"]
        flags += ["--skip-tokenizer-init", "--gpu-memory-utilization=0.05"]
        flags += [f"--kv-cache-memory-bytes={128 << 20}"]
        flags += ["--worker-extension-cls=tests.connectors.vllm.spoiler.Spoiler"]
        with (
            Server(weights("gqa"), config, tmp_path / role, flags, {"KVD_SOCKET": second.socket}),
            start_engine(config, env={"KVD_SOCKET": first.socket}, **shared) as engine,
        ):
            yield engine

    return start


def test_engines_that_span_nodes(spanning, prompt):
    with (
        peer() as a,
        peer() as b,
        peer() as c,
        # Decode's first stage runs beside prefill's second, so every layer has to travel.
        spanning("kv_producer", a, b) as prefill,
        spanning("kv_consumer", b, c) as decode,
    ):
        check(prefill, *write(prefill, prompt))
        halves = [daemon.status().pool.stored_bytes for daemon in (a, b)]
        assert halves[0] == halves[1] > 0
        wait_until(lambda: a.metric("kvd_hit_tokens_total") == 1024, "the engine's report")
        wait_until(lambda: b.status().models[0].title, "the second node's description")
        assert not b.metric("kvd_hit_tokens_total")
        check_handoff(prefill, decode, prompt, [100, 600])
        assert all(daemon.metric("kvd_transfer_bytes_total", op="pull") for daemon in (b, c))
        wait_until(lambda: not any(daemon.status().leases for daemon in (a, b, c)))

        tokens = prompt()
        params = prefill.run(tokens, **PREFILL).params
        c.kill()
        assert decoded(decode, tokens, params) == (greedy(tokens), 0)
        assert decode.outcomes()["daemon_away"] > 0 == decode.metric("kvd_daemon_up")


def test_a_prompt_from_another_node_is_a_hit(start_engine, prompt):
    with (
        Directory() as directory,
        peer(directory=directory.url) as here,
        peer(directory=directory.url) as there,
        start_engine(kvd_config(here.socket)) as writer,
        start_engine(kvd_config(there.socket), block_size=32) as reader,
    ):
        prompts = write(writer, prompt)
        # Hints are published in order, so once a later prompt hits, these are known.
        wait_until(lambda: writer.run(last := prompt(200)) and reader.run(last).loaded)
        check(reader, *prompts)
        assert there.metric("kvd_transfer_bytes_total", op="pull") > 0
        assert reader.outcomes()["peer"] >= 512

        stranded = prompt()
        writer.run(stranded)
        here.kill()
        assert reader.run(stranded)[:2] == (greedy(stranded), 0)


def test_nixl_hands_off_and_kvd_only_caches(start_engine, daemon, plain, prompt):
    def start(role, **args):
        nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        return start_engine(multi_config(nixl, kvd_config(daemon.socket)), env=env, **args)

    tokens = prompt()
    plain.run(tokens[:300])
    with start("kv_producer") as prefill, start("kv_consumer") as decode:
        (result,) = prefill.results(prefill.add(tokens, **PREFILL))
        assert result.loaded == prefill.metric("kvd_loaded_tokens") == 256
        assert "remote_block_ids" in result.params
        assert "kvd" not in result.params
        answer, loaded = decoded(decode, tokens, result.params)
        assert answer == greedy(tokens)
        assert loaded >= len(tokens) - 1
        assert decode.metric("kvd_loaded_tokens") == 0
        prefill.settle()
        assert prefill.used_pages() == 0
    assert plain.run(tokens)[:2] == (greedy(tokens), 512)
