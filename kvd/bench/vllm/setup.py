"""What the measurements share: engines of one kind, prompts, and checks that the work was done."""

import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvd.bench.vllm.servers import Server

LOADED = "vllm:external_prefix_cache_hits_total"
POOL = "1GiB"


@dataclass
class Setup:
    model: str
    tokens: int
    rounds: int
    logs: Path
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def prompt(self, tokens: int | None = None) -> list[int]:
        """One that no engine has seen."""
        return random.Random(next(self._numbers)).choices(range(100, 700), k=tokens or self.tokens)

    def serve(self, connector: dict[str, Any] | None, env: dict[str, str] | None = None) -> Server:
        flags = ["--enforce-eager", "--dtype=float32", f"--max-model-len={self.tokens + 48}"]
        flags += [f"--kv-cache-memory-bytes={512 << 20}", "--gpu-memory-utilization=0.05"]
        return Server(self.model, connector, self.logs / str(next(self._numbers)), flags, env)


def kvd_connector(socket: str, role: str = "kv_both") -> dict[str, Any]:
    extra = {"socket": socket}
    return {"kv_connector": "KvdConnector", "kv_role": role, "kv_connector_extra_config": extra}


def first_token(server: Server, prompt: list[int], **fields: Any) -> tuple[float, list[int]]:
    """The seconds that it took, and the token."""
    began = time.perf_counter()
    reply = server.complete(prompt, 1, **fields)
    return time.perf_counter() - began, reply["choices"][0]["token_ids"]


def expect(what: str, found: Any, expected: Any) -> None:
    if found != expected:
        raise RuntimeError(f"the run does not count: {what} gave {found}, not {expected}")
