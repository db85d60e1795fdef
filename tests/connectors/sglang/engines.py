"""Real SGLang engines, each in processes of its own, driven through a pipe."""

import asyncio
import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from typing import NamedTuple

import cloudpickle

from kvd.bench.sglang.servers import kvd_environment
from tests.connectors.calls import answer_calls

# Importing SGLang takes far longer than starting a small engine, so one process does it for all.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["sglang.srt.entrypoints.engine", "sglang.srt.models.registry", "kvd.client.paths.choice"]
)
PATIENCE = 300


class Result(NamedTuple):
    tokens: list
    loaded: int  # tokens that came from kvd
    cached: int


class Engine:
    """`call` runs a function in the engine's process, with a `Driver` as its first argument.

    `settings` are kvd's, or None for an engine without it. `prepare` runs before the engine starts.
    """

    def __init__(self, model, settings, log, env=None, prepare=None, **args):
        args = {
            "model_path": str(model),
            "radix_cache_backend": settings and "kvd",
            "device": "cpu",
            "attention_backend": "torch_native",
            "dtype": "float32",
            "max_total_tokens": 4096,
            "max_running_requests": 16,
            "skip_tokenizer_init": True,
            "sleep_on_idle": True,
            "log_level": "info",
        } | args
        # On a busy machine, a second without an answer does not mean that the daemon has stalled.
        env = (kvd_environment(**{"timeout": 30} | settings) if settings else {}) | (env or {})
        self.log = log
        log.touch()
        self._pipe, theirs = CONTEXT.Pipe()
        setup = theirs, args, env, log, cloudpickle.dumps(prepare)
        self._process = CONTEXT.Process(target=_serve, args=setup)
        self._process.start()
        theirs.close()

    def call(self, function, *args, **kwargs):
        with contextlib.suppress(BrokenPipeError):  # it failed to start, and has said why
            self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        deadline = time.monotonic() + PATIENCE
        while not self._pipe.poll(0.2):
            if time.monotonic() > deadline or "hit an exception" in self.log.read_text():
                raise RuntimeError(f"the engine hangs or died:\n{self.log.read_text()[-3000:]}")
        try:
            error, value = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            error = "the engine died"
        if error:
            raise RuntimeError(f"{error}\nThe engine's log ends:\n{self.log.read_text()[-3000:]}")
        return value

    def __getattr__(self, name):
        method = getattr(Driver, name)
        return lambda *args, **kwargs: self.call(method, *args, **kwargs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its schedulers too
        self._process.kill()
        self._process.join()
        assert "kvd: unexpected error" not in self.log.read_text()


class Driver:
    def __init__(self, engine):
        self.engine = engine

    async def generate(self, tokens, count=8, **fields):
        from sglang.srt.managers.io_struct import GenerateReqInput

        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        request = GenerateReqInput(input_ids=tokens, sampling_params=sampling, **fields)
        reply = await anext(self.engine.tokenizer_manager.generate_request(request, None))
        info = reply["meta_info"]
        loaded = (info.get("cached_tokens_details") or {}).get("storage", 0)
        return Result(reply["output_ids"], loaded, info.get("cached_tokens", 0))

    def wait(self, *coroutines):
        async def together():
            return await asyncio.gather(*coroutines)

        return self.engine.loop.run_until_complete(together())

    def forget(self):
        """Wait for all copies, and empty the engine's own cache. SGLang then looks for leaks."""
        (reply,) = self.wait(self.engine.tokenizer_manager.flush_cache(timeout_s=PATIENCE / 4))
        assert reply.success

    def update(self, folder, flush):
        from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput

        request = UpdateWeightFromDiskReqInput(model_path=str(folder), flush_cache=flush)
        (reply,) = self.wait(self.engine.tokenizer_manager.update_weights_from_disk(request, None))
        assert reply[0], reply

    def run_warm(self, tokens, **fields):
        """Run with whatever the engine's own cache holds, and leave it there."""
        return self.wait(self.generate(tokens, **fields))[0]

    def run_all(self, prompts, **fields):
        return self.wait(*(self.generate(tokens, **fields) for tokens in prompts))

    def run(self, tokens, **fields):
        """Any hit is kvd's, and all is saved when it returns."""
        self.forget()
        result = self.run_warm(tokens, **fields)
        self.forget()
        return result


def _serve(pipe, args, env, log, prepare):
    os.setsid()
    os.environ.update(env)
    # Several ranks need this, though only SGLang's compiled kernels would bind a thread.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|0|0"
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import sglang

    # SGLang would spawn its schedulers, and each would import it again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    try:
        if prepare := cloudpickle.loads(prepare):
            prepare()
        driver = Driver(sglang.Engine(**args))
    except Exception:
        pipe.send((traceback.format_exc(), None))
        return
    answer_calls(pipe, driver)
