"""Time to the first token on a sample of a trace, through engines whose own cache is too small.

kvd and LMCache need different releases of vLLM, so each stands beside its own without a cache.
"""

import os
import random
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from kvd.bench.local_daemon import local_daemon
from kvd.bench.ports import free_port
from kvd.bench.report import Result
from kvd.bench.trace_baselines import Trace
from kvd.bench.vllm.servers import CPU_ENVIRONMENT, Process, Server
from kvd.bench.vllm.setup import LOADED, first_token, kvd_connector
from scripts.bench_peers.errors import BenchFailed

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Fewer layers shrink the computing and the KV alike, so that more requests fit in the time.
_LAYERS = 4
_SESSIONS, _REQUESTS = 6, 120
_TOKENS = 16  # for each of the trace's blocks
_CHUNK = 128  # the engine's page on a CPU, and both caches' block
_MAX_BLOCKS = 256
_PEERS_PYTHON = ".venv-peers/bin/python"


def sample(trace: Trace) -> list[list[int]]:
    """The tokens of the requests that a few sessions make, from the trace's middle on."""
    requests = [blocks[:_MAX_BLOCKS] for blocks in trace[len(trace) // 2 :] if blocks]
    sessions = list(dict.fromkeys(blocks[0] for blocks in requests))[:_SESSIONS]
    chosen = [blocks for blocks in requests if blocks[0] in sessions][:_REQUESTS]
    return [[token for block in blocks for token in _tokens(block)] for blocks in chosen]


def _tokens(block: int) -> list[int]:
    return random.Random(block).choices(range(100, 40_000), k=_TOKENS)


def run(name: str, trace: Trace) -> list[Result]:
    prompts = sample(trace)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvd-")))
        pairs = _start(stack, folder, max(map(len, prompts)))
        servers = [server.ready() for pair in pairs.values() for server in pair]
        answers: dict[Server, list[tuple[float, list[int]]]] = {server: [] for server in servers}
        for server in servers:
            first_token(server, [50] * 2 * _CHUNK)
        for prompt in prompts:
            for server in servers:
                answers[server].append(first_token(server, prompt))
        results = []
        for cache, (cached, plain) in pairs.items():
            (own, tokens), (without, right) = (
                zip(*answers[s], strict=True) for s in (cached, plain)
            )
            # Rounding may differ between a prompt computed whole and in parts.
            if np.mean(np.equal(tokens, right)) < 0.98 or not cached.metric(LOADED):
                raise BenchFailed(f"{cache} gave wrong tokens or no hit, so the run does not count")
            for figure, of in (("mean", statistics.fmean), ("p99", _p99)):
                work = f"{figure} first token with {cache}, {name}"
                results.append(Result(work, of(own) * 1e3, "no cache", of(without) * 1e3, "ms"))
    return results


def _p99(seconds: Any) -> float:
    return float(np.percentile(seconds, 99))


def _start(stack: ExitStack, folder: Path, longest: int) -> dict[str, tuple[Server, Server]]:
    """For each cache, an engine with it and one without."""
    model = folder / "model"
    transformers.logging.set_verbosity_error()  # it would list the layers that are left out
    transformers.AutoTokenizer.from_pretrained(_MODEL).save_pretrained(model)
    shorter = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, num_hidden_layers=_LAYERS)
    shorter.save_pretrained(model)
    # The engine holds the longest prompt and no more.
    pages = longest // _CHUNK + 3
    flags = ["--enforce-eager", "--dtype=float32", f"--max-model-len={longest + 1}"]
    flags += [f"--block-size={_CHUNK}", f"--num-gpu-blocks-override={pages}"]
    flags += [f"--kv-cache-memory-bytes={256 << 20}", "--gpu-memory-utilization=0.05"]

    def pair(name: str, connector: dict[str, Any], python: str, env: dict[str, str]) -> Any:
        return tuple(
            stack.enter_context(Server(model, own, folder / f"{name}{n}", flags, env, python))
            for n, own in enumerate((connector, None))
        )

    env = CPU_ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}  # LMCache needs that
    daemon = stack.enter_context(local_daemon(pool_size="1GiB"))
    ours = pair("kvd", kvd_connector(daemon.socket), ".venv-vllm/bin/python", env)
    packages = f".venv-vllm/lib/python3.{sys.version_info.minor}/site-packages"
    env |= {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, (".venv-peers/engine", packages))),
        "LMCACHE_MP_TRANSFER_MODE": "lmcache_driven",
        "LMCACHE_TRACK_USAGE": "false",
    }
    port = free_port()
    command = [_PEERS_PYTHON, "-m", "lmcache.v1.multiprocess.server", "--host=127.0.0.1"]
    command += [f"--port={port}", f"--chunk-size={_CHUNK}", "--disable-observability"]
    command += ["--l1-size-gb=1", "--no-l1-use-lazy", "--eviction-policy=LRU"]
    stack.enter_context(Process(command, folder / "server", env)).wait_for(port)
    connector = {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"lmcache.mp.server_urls": f"tcp://127.0.0.1:{port}"},
    }
    return {"kvd": ours, "LMCache": pair("lmcache", connector, _PEERS_PYTHON, env)}
