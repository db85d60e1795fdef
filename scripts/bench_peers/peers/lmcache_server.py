"""LMCache's multi-process server, through the adapters that its vLLM connector uses."""

import itertools
import sys
import time

import torch
import zmq
from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
from lmcache.v1.multiprocess.token_codec import pack_token_ids

from scripts.bench_peers.peers import workload
from scripts.bench_peers.peers.harness import serve, start_server
from scripts.bench_peers.peers.workload import BLOCKS, HEAD_DIM, HEADS, LAYERS, TOKENS

_PORT = 5555
_URL = f"tcp://127.0.0.1:{_PORT}"


class LMCache(workload.Store):
    """Its chunks are always NHD, so it is HND pages that make it permute."""

    def __init__(self, permute: bool, mode: str) -> None:
        server = [sys.executable, "-m", "lmcache.v1.multiprocess.server"]
        server += ["--host=127.0.0.1", f"--port={_PORT}", "--disable-observability"]
        server += [f"--l1-size-gb={1.5 * workload.SIZE / 2**30}", "--eviction-policy=LRU"]
        server += ["--no-l1-use-lazy", f"--supported-transfer-mode={mode}"]
        if mode == "engine_driven":
            server += ["--shm-name=l1"]  # or the chunks travel over the socket
        start_server(server, _PORT)

        one_rank = adapters.ParallelStrategy(False, 1, 0, 1, 1, 1)
        common = (zmq.Context.instance(), "llama-3.1-8b", TOKENS, one_rank)
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([_URL], *common)
        self._worker = adapters.LMCacheMPWorkerAdapter(
            _URL, *common, extra_config={"lmcache.mp.mp_transfer_mode": mode}
        )
        page = (HEADS, TOKENS, HEAD_DIM) if permute else (TOKENS, HEADS, HEAD_DIM)
        tensors = [torch.empty(2, BLOCKS, *page, dtype=torch.bfloat16) for _ in range(LAYERS)]
        self._worker.register_kv_caches(
            {f"layers.{number}": layer for number, layer in enumerate(tensors)},
            layout_hints={"kv_layout": "HND" if permute else "NHD"},
        )
        # Only now, because registering may move the tensors to shared memory.
        self.layers = [tensor.view(torch.int16).numpy() for tensor in tensors]
        self._requests = itertools.count()

    def before_put(self) -> None:
        self._worker.req_client.clear(force=True).result()
        first = next(self._requests)
        self._request = f"put-{first}"
        self._tokens = pack_token_ids(range(first, first + BLOCKS * TOKENS))

    def put(self, pages: list[int]) -> None:
        event = self._worker.create_recorded_event()
        self._worker.submit_store_request(self._request, self._operation(pages), event)
        if not self._worker.store_futures.pop(self._request).result():
            raise RuntimeError("LMCache's store failed")

    def before_get(self) -> None:
        # A store is answered a moment before its chunks can be found.
        deadline = time.monotonic() + 10
        while (found := self._lookup()) != BLOCKS * TOKENS:
            if time.monotonic() > deadline:
                raise RuntimeError(f"LMCache kept only {found} tokens")

    def _lookup(self) -> int:
        self._request = f"get-{next(self._requests)}"
        self._scheduler.maybe_submit_lookup_request(self._request, self._tokens)
        while (found := self._scheduler.check_lookup_result(self._request)) is None:
            time.sleep(0.001)
        return found

    def get(self, pages: list[int]) -> None:
        event = self._worker.create_recorded_event()
        self._worker.submit_retrieve_request(self._request, self._operation(pages), event)
        future, _ = self._worker.retrieve_futures.pop(self._request)
        if not future.result():
            raise RuntimeError("LMCache's retrieve failed")

    def _operation(self, pages: list[int]) -> adapters.LoadStoreOp:
        return adapters.LoadStoreOp(self._tokens, [pages], 0, BLOCKS * TOKENS)


if __name__ == "__main__":
    serve(lambda **options: workload.commands(LMCache(**options)))
