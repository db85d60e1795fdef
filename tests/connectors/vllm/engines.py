"""Real vLLM engines, each in a process of its own, driven through a pipe."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections import Counter
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from tests.connectors.calls import answer_calls

# Importing vLLM takes longer than starting a small engine, so one process does it for all.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "vllm.entrypoints.llm",
        "vllm.v1.engine.core",
        "vllm.v1.worker.cpu_worker",
        "vllm.v1.worker.cpu.standalone_model_runner",
        "vllm.model_executor.models.llama",
    ]
)
PATIENCE = 400


def kvd_config(socket, role="kv_both", **settings):
    # On a busy machine, a second without an answer does not mean that the daemon has stalled.
    settings = {"socket": str(socket), "timeout": 30} | settings
    return {"kv_connector": "KvdConnector", "kv_role": role, "kv_connector_extra_config": settings}


def multi_config(*connectors, policy="recompute"):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"connectors": list(connectors)},
    }


class Result(NamedTuple):
    tokens: list
    loaded: int  # tokens that did not have to be computed
    params: dict | None


class Engine:
    """`call` runs a function in the engine's process, with a `Driver` as its first argument.

    `tree` is a folder with another release of kvd.
    """

    def __init__(self, model, connector, log, env=None, tree=None, **args):
        args = {
            "model": str(model),
            "kv_transfer_config": connector,
            "dtype": "float32",
            "enforce_eager": True,
            "max_model_len": 2048,
            "max_num_seqs": 8,
            "max_num_batched_tokens": 2048,
            "kv_cache_memory_bytes": 128 << 20,
            "gpu_memory_utilization": 0.05,
            "skip_tokenizer_init": True,
            "disable_log_stats": False,
            "worker_extension_cls": "tests.connectors.vllm.spoiler.Spoiler",
        } | args
        self.log = log
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_serve, args=(theirs, args, env or {}, log, tree))
        self._process.start()
        theirs.close()

    def call(self, function, *args, **kwargs):
        with contextlib.suppress(BrokenPipeError):  # it failed to start, and has said why
            self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        assert self._pipe.poll(PATIENCE), f"the engine hangs:\n{self.log.read_text()[-4000:]}"
        error, value = self._pipe.recv()
        if error:
            raise RuntimeError(f"{error}\nThe engine's log ends:\n{self.log.read_text()[-1500:]}")
        return value

    def __getattr__(self, name):
        method = getattr(Driver, name)
        return lambda *args, **kwargs: self.call(method, *args, **kwargs)

    @contextlib.contextmanager
    def bypassing(self, cause, requests=1):
        """Checks that so many requests bypass kvd for this cause, and that it is logged once."""
        before = self.metric("kvd_bypasses", cause=cause)
        yield
        assert self.metric("kvd_bypasses", cause=cause) == before + requests
        assert self.log.read_text().count(f"bypasses kvd ({cause}") == 1

    @contextlib.contextmanager
    def counting(self, **expected):
        """Checks what became of the tokens that the engine's own cache lacked."""
        before = self.outcomes()
        yield
        assert (counted := dict(self.outcomes() - before)) == expected, counted

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # its workers too
        self._process.kill()
        self._process.join()
        if self.log.exists():
            assert "which kvd does not expect of vLLM" not in self.log.read_text()


class Driver:
    def __init__(self, llm):
        self.llm, self.engine = llm, llm.llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.finished = {}
        self._requests = 0

    def add(self, tokens, count=8, params=None, lora=None, **extra):
        from vllm import SamplingParams

        self._requests += 1
        name = str(self._requests)
        sampling = SamplingParams(
            temperature=0,
            max_tokens=count,
            ignore_eos=True,
            extra_args=params and {"kv_transfer_params": params},
        )
        prompt = {"prompt_token_ids": tokens, **extra}
        self.engine.add_request(name, prompt, sampling, lora_request=lora)
        return name

    def step(self):
        for output in self.engine.step():
            if output.finished:
                tokens = list(output.outputs[0].token_ids)
                result = Result(tokens, output.num_cached_tokens, output.kv_transfer_params)
                self.finished[output.request_id] = result

    def step_until(self, condition):
        deadline = time.monotonic() + PATIENCE / 4
        while not condition():
            assert time.monotonic() < deadline, "the engine makes no progress"
            self.step()
            time.sleep(0.001)

    def results(self, *names):
        self.step_until(lambda: all(name in self.finished for name in names))
        return [self.finished.pop(name) for name in names]

    def settle(self):
        """Step until all saves have ended, as a server does by itself."""
        self.step_until(lambda: not self.scheduler.has_requests())

    def forget(self):
        """Empty the engine's own prefix cache, so that any hit is kvd's."""
        assert self.llm.reset_prefix_cache()

    def run(self, tokens, **kwargs):
        self.forget()
        return self.run_warm(tokens, **kwargs)

    def run_warm(self, tokens, **kwargs):
        """Run with whatever the engine's own prefix cache holds."""
        (result,) = self.results(self.add(tokens, **kwargs))
        self.settle()
        return result

    def run_spoilt(self, tokens, **kwargs):
        """Save wrong KV under the prompt's keys."""
        self.llm.collective_rpc("flip_embeddings")
        try:
            return self.run(tokens, **kwargs)
        finally:
            self.llm.collective_rpc("flip_embeddings")

    def metric(self, name, **labels):
        return sum(
            m.value
            for m in self.llm.get_metrics()
            if m.name == f"vllm:{name}" and labels.items() <= m.labels.items()
        )

    def outcomes(self):
        """The engine's counts of tokens so far, by tier or cause."""
        names = {f"vllm:kvd_{kind}_tokens" for kind in ("hit", "missed", "handoff")}
        counts = Counter()
        for m in self.llm.get_metrics():
            if m.name in names:
                counts[m.labels.get("tier") or m.labels.get("cause") or "handoff"] += m.value
        return counts

    def releases(self):
        """vLLM's version, and the folder that kvd came from."""
        return sys.modules["vllm"].__version__, Path(sys.modules["kvd"].__file__).parents[1]

    def stored_model(self):
        """The `kvd.Model` under which the connector stores."""
        return self.scheduler.connector._scheduler.keys._model

    def used_pages(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()


class PreviousRelease(BaseManager):
    """A process that starts engines of the vLLM release before this one, as `Engine` does here."""

    def __init__(self):
        super().__init__(ctx=multiprocessing.get_context("spawn"))
        self.start(_import_vllm_from, [str(Path(sys.prefix, "previous"))])

    def engine(self, model, connector, log, **args):
        return RemoteEngine(self.Engine(model, connector, log, **args), log)


PreviousRelease.register("Engine", Engine, exposed=["call", "__exit__"])


class RemoteEngine(Engine):
    def __init__(self, proxy, log):
        self._proxy, self.call, self.log = proxy, proxy.call, log

    def __exit__(self, *_):
        self._proxy.__exit__()


def _import_vllm_from(folder):
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, os.environ["PYTHONPATH"]])


def _serve(pipe, args, env, log, tree):
    os.setsid()
    if tree:
        sys.path.insert(0, str(tree))
    os.environ.update(env)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from vllm import LLM

    try:
        driver = Driver(LLM(**args))
    except Exception:
        pipe.send((traceback.format_exc(), None))
        return
    answer_calls(pipe, driver)
