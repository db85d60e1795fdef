"""`sglang serve` processes on loopback, and a client for them."""

import json
import sys
from pathlib import Path
from typing import Any

from kvd.bench.ports import free_port
from kvd.bench.vllm.servers import Process, post, send

# What SGLang needs to run on a CPU without its compiled kernels, and to stay on loopback.
CPU_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
CPU_FLAGS = ["--device=cpu", "--attention-backend=torch_native", "--dtype=float32"]
KVD = "--radix-cache-backend=kvd"


class Server(Process):
    """It starts in the background, so that several start at once. Call `ready` before use."""

    def __init__(self, model: Any, log: Path, flags: list[Any], env: dict[str, str]) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model]
        command += [*CPU_FLAGS, "--skip-tokenizer-init", "--skip-server-warmup", "--sleep-on-idle"]
        command += [*flags, "--host=127.0.0.1", f"--port={self.port}"]
        super().__init__(command, log, CPU_ENVIRONMENT | env)

    def ready(self) -> "Server":
        self.wait_for(self.port)
        return self

    def complete(self, tokens: list[int], count: int, **fields: Any) -> dict[str, Any]:
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": tokens, "sampling_params": sampling, **fields}
        return post(f"{self.url}/generate", body)

    def forget(self) -> None:
        """Empty the engine's own prefix cache, once its saves have ended."""
        send(f"{self.url}/flush_cache?timeout=60", None)


def kvd_environment(socket: Any, **settings: Any) -> dict[str, str]:
    return {"KVD_SGLANG": json.dumps({"socket": str(socket), **settings})}
