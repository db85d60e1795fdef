"""`vllm serve` processes, through HTTP."""

import json
import sys
import urllib.error
from pathlib import Path

import pytest
import torch
import transformers

from kvd.bench.ports import free_port
from kvd.bench.vllm.servers import Process, Server, completion, post, send
from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.models import greedy
from tests.connectors.vllm.routers.subscriber import Subscriber
from tests.daemons import Daemon, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROXY = Path(__file__).parents[3] / "examples" / "vllm_proxy.py"
FLAGS = [
    "--enforce-eager",
    "--dtype=float32",
    "--max-model-len=1024",
    "--max-num-batched-tokens=1024",
    "--max-num-seqs=4",
    f"--kv-cache-memory-bytes={128 << 20}",
    "--gpu-memory-utilization=0.05",
    "--worker-extension-cls=tests.connectors.vllm.spoiler.Spoiler",
]
LOADED = "vllm:external_prefix_cache_hits_total"


def test_a_real_model_is_handed_off_between_two_daemons_through_the_proxy(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def question(animal):
        facts = " ".join(f"Box {n} holds {n * 7 % 23} stones." for n in range(24))
        messages = [{"role": "user", "content": f"My pet is a {animal}. {facts} What is my pet?"}]
        ids = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        output = oracle.generate(**ids, max_new_tokens=8, do_sample=False, eos_token_id=[])[0]
        return messages, output[:-8].tolist(), output[-8:].tolist()

    port = free_port()
    with (
        Daemon(peer_listen=f"127.0.0.1:{free_port()}") as near,
        Daemon() as far,
        Server(MODEL, kvd_config(near.socket, "kv_producer"), tmp_path / "p", FLAGS) as prefill,
        Server(MODEL, kvd_config(far.socket, "kv_consumer"), tmp_path / "d", FLAGS) as decode,
        Process(
            [
                sys.executable,
                PROXY,
                "--prefill",
                prefill.url,
                "--decode",
                decode.url,
                "--port",
                port,
            ],
            tmp_path / "proxy",
        ) as proxy,
    ):
        prefill.ready(), decode.ready(), proxy.wait_for(port)
        url = f"http://127.0.0.1:{port}/v1"

        def through_proxy(prompt):
            before = decode.metric(LOADED)
            reply = post(f"{url}/completions", completion(prompt, 8))
            assert decode.metric(LOADED) - before == len(prompt) - 1
            return reply["choices"][0]["token_ids"]

        _, prompt, answer = question("zebra")
        assert through_proxy(prompt) == answer
        assert far.metric("kvd_transfer_bytes_total", op="pull") > 0
        assert decode.metric("vllm:kvd_loaded_tokens_total") == len(prompt) - 1
        assert decode.metric("vllm:kvd_hits_total") == decode.metric("vllm:kvd_loads_total") == 1

        messages, prompt, answer = question("parrot")
        before = decode.metric(LOADED)
        chat = {"messages": messages, "max_completion_tokens": 8, "stream": True}
        chat |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        assert streamed(f"{url}/chat/completions", chat) == answer
        assert decode.metric(LOADED) - before == len(prompt) - 1

        post(f"{prefill.url}/collective_rpc", {"method": "flip_embeddings"})
        _, prompt, answer = question("tiger")
        assert through_proxy(prompt) != answer
        post(f"{prefill.url}/collective_rpc", {"method": "flip_embeddings"})
        wait_until(lambda: not near.status().leases and not far.status().leases, "leases to end")

        handed_off = decode.metric("vllm:kvd_handoff_tokens_total")
        assert handed_off == decode.metric(LOADED)
        wait_until(lambda: far.metric("kvd_handoff_tokens_total") == handed_off, "the report")
        assert far.metric("kvd_hit_tokens_total") == near.metric("kvd_hit_tokens_total") == 0
        assert [one.title for one in far.status().described] == [MODEL]

        wait_until(lambda: prefill.metric("vllm:kvd_daemon_up") == 1)
        near.kill()
        wait_until(lambda: not prefill.metric("vllm:kvd_daemon_up"), "the idle engine's gauge")
        _, prompt, answer = question("llama")
        assert (
            post(f"{url}/completions", completion(prompt, 8))["choices"][0]["token_ids"] == answer
        )

        with pytest.raises(urllib.error.HTTPError, match="400"):
            post(f"{url}/completions", {"prompt": [5] * 2000})


def streamed(url, body):
    lines = send(url, body).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    return [token for event in events for token in event["choices"][0].get("token_ids") or []]


def test_one_flag_and_data_parallel_ranks(weights, daemon, prompt, tmp_path):
    flag = {"kv_connector": "KvdConnector", "kv_role": "kv_both"}
    flags = [*FLAGS, "--skip-tokenizer-init", "--data-parallel-size=2", "--api-server-count=1"]
    flags += ["--distributed-executor-backend=uni"]
    # With this variable set, to any value, ranks may share a NUMA node.
    env = {"KVD_SOCKET": daemon.socket, "VLLM_CPU_SIM_MULTI_NUMA": "0"}
    with (
        Subscriber(ranks=2, page=128) as routers,
        Server(weights("gqa"), flag, tmp_path / "log", [*flags, routers.flag], env) as server,
    ):

        def ask(rank, tokens, count):
            headers = {"X-data-parallel-rank": str(rank)}
            reply = post(f"{server.url}/v1/completions", completion(tokens, count), headers)
            assert reply["choices"][0]["token_ids"] == greedy(tokens, count)

        def shares(writer, reader, tokens):
            saves = server.metric("vllm:kvd_saves_total", engine=str(writer))
            loaded = server.metric(LOADED, engine=str(reader))
            ask(writer, tokens, 1)
            # The rank has no request now, and must step by itself to see its save end.
            wait_until(lambda: server.metric("vllm:kvd_saves_total", engine=str(writer)) > saves)
            wait_until(lambda: routers.in_pool(tokens)[writer] == 512)
            assert routers.in_pool(tokens)[reader] == 0
            ask(reader, tokens, 8)
            wait_until(lambda: routers.in_pool(tokens) == [512, 512])
            return server.metric(LOADED, engine=str(reader)) - loaded == 512

        server.ready()
        tokens = prompt()
        assert shares(0, 1, tokens)
        post(f"{server.url}/reset_prefix_cache?reset_external=true")
        wait_until(lambda: routers.in_pool(tokens) == [0, 0])
        before = server.metric(LOADED, engine="1")
        assert shares(1, 0, tokens)
        assert server.metric(LOADED, engine="1") == before
        daemon.clear()  # both ranks are idle
        wait_until(lambda: routers.in_pool(tokens) == [0, 0])
