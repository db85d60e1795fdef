"""A real engine core, scheduler, connector and daemon around a model that only checks its pages.

Each token's KV is a hash of the weights and of the tokens so far. Every step first compares all the
KV that it would attend to, so one wrong page fails the test, at a thousandth of a real step's cost.
"""

import itertools
import queue
import random
import time
import zlib
from collections import Counter, deque
from concurrent.futures import Future, wait

import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.engine import EngineCoreRequest, EngineCoreRequestType
from vllm.v1.engine.core import EngineCoreProc, EngineShutdownState
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

from kvd.connectors.vllm.scheduler.phases import TRANSITIONS, Phase

PAGE = 32
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


def hashes(tokens, seed):
    chain = itertools.accumulate(tokens, lambda h, t: zlib.crc32(b"%d" % t, h), initial=seed)
    return [value % (1 << 24) for value in chain][1:]  # exact in float32


def continued(tokens, length):
    """What the model generates, under any weights."""
    tokens = list(tokens)
    while len(tokens) < length:
        tokens.append(3 + (tokens[-1] * 31 + len(tokens)) % 700)
    return tokens


class Model(CPUWorker):
    """`delay()` gives the steps by which a copy starts late. `fails()` makes a load miss."""

    weights = 0
    delay = fails = staticmethod(lambda: 0)

    def adopt(self, scheduler):
        self.scheduler, self.late = scheduler, []
        layers = self.vllm_config.compilation_config.static_forward_context
        self.tables = []
        for group in scheduler.kv_cache_config.kv_cache_groups:
            pages = layers[next(iter(group.kv_cache_specs))].kv_cache
            values = pages[:, 0].view(len(pages), 2, PAGE, -1)[:, 1, :, 0]
            self.tables.append((values, getattr(group.manager_config.params, "sliding_window", 0)))

    def execute_model(self, output):
        connector = self.model_runner.kv_connector
        if has_kv_transfer_group():
            self._disturb(output.kv_connector_metadata)
        if not output.num_scheduled_tokens:
            return connector.no_forward(output)
        connector.pre_forward(output)
        names = list(output.num_scheduled_tokens)
        sampled = [self._forward(name, output.num_scheduled_tokens[name]) for name in names]
        self.result = ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        self.result.kv_connector_output = connector.post_forward(output.finished_req_ids)
        return None

    def retrain(self):
        """An update that kvd cannot see, as by a trainer's own worker method."""
        self.weights += 1

    def reset_weights(self):
        self.weights += 1

    def checkpoint_prepare(self):
        """There is no communicator to let go of."""

    checkpoint_restore = checkpoint_prepare

    def sample_tokens(self, grammar):
        return self.result

    def sleep(self, level=1):
        """As a GPU's worker does: the pages are lost."""
        if has_kv_transfer_group():
            get_kv_transfer_group().unregister_kv_caches()
        for values, _ in self.tables:
            values.zero_()

    def wake_up(self, tags=None):
        if has_kv_transfer_group():
            get_kv_transfer_group().restore_kv_caches()

    def discard(self, tags):
        self.sleep()

    def _forward(self, name, count):
        request = self.scheduler.requests[name]
        end = request.num_computed_tokens
        start, tokens = end - count, continued(request.prompt_token_ids, end + 1)
        truth = torch.tensor(hashes(tokens[:end], self.weights), dtype=torch.float32)
        rows = self.scheduler.kv_cache_manager.get_block_ids(name)
        for (values, window), row in zip(self.tables, rows, strict=True):
            positions = torch.arange(end)
            pages, slots = torch.tensor(row)[positions // PAGE], positions % PAGE
            seen = slice(max(start - window + 1, 0) if window else 0, start)
            assert torch.equal(values[pages[seen], slots[seen]], truth[seen]), f"wrong KV: {name}"
            values[pages[start:], slots[start:]] = truth[start:]
        return tokens[-1:] if end >= request.num_tokens else []

    def _disturb(self, step):
        for name, load in step.loads.items():
            if self.fails():
                copies = [c._replace(keys=[key[::-1] for key in c.keys]) for c in load.copies]
                step.loads[name] = load._replace(copies=copies)
        for kind in "loads", "saves":
            self.late += [(self.delay(), kind, *job) for job in getattr(step, kind).items()]
            setattr(step, kind, {})
        late, self.late = self.late, []
        for steps, kind, name, job in late:
            if steps:
                self.late.append((steps - 1, kind, name, job))
            else:
                getattr(step, kind)[name] = job


class AsyncModel(Model):
    """Asynchronous scheduling is the default on GPUs, and vLLM turns it off on a CPU."""

    def __init__(self, vllm_config, *args, **kwargs):
        super().__init__(vllm_config, *args, **kwargs)
        vllm_config.scheduler_config.async_scheduling = True


class Server:
    """Gives the engine's core the loop and the controls that it has under `vllm serve`."""

    def __init__(self, driver):
        self.core = core = driver.engine.engine_core.engine_core
        core.__class__ = EngineCoreProc
        core.input_queue, core.output_queue = queue.Queue(), queue.Queue()
        core._deferred_inputs = deque()
        core.engines_running = core.reject_new_requests = False
        core.shutdown_state = EngineShutdownState.RUNNING
        self.scheduler, self.used_pages = core.scheduler, driver.used_pages
        self.model = core.model_executor.driver_worker.worker
        self.model.adopt(self.scheduler)
        self.requests, self.tokens, self.ended = {}, {}, {}  # `ended` is in order
        self.counts, self.most_pages, self.hears_copies = Counter(), 0, True

    @classmethod
    def run(cls, driver, function, *args):
        """For `Engine.call`. Each function starts on an empty engine, and must leave one."""
        if not hasattr(driver, "server"):
            driver.server = cls(driver)
        server = driver.server
        server.hears_lookups = server.hears_copies = True
        server.model.delay = server.model.fails = lambda: 0
        server.forget()
        server.states.transitions.clear()
        result = function(server, *args)
        server.settle()
        assert not server.scheduler.requests
        assert server.used_pages() == 0
        assert not any(page.ref_cnt for page in server.pages if not page.is_null)
        assert server.states.transitions.keys() <= TRANSITIONS.keys()
        assert not list(server.states) and not server.states.count(*Phase)
        return result

    @property
    def states(self):
        """The connector's `Requests`."""
        return self.scheduler.connector._scheduler.requests

    @property
    def pages(self):
        return self.scheduler.kv_cache_manager.block_pool.blocks

    def add(self, prompt, count=4, params=None, *, sampling=(), extra=(), **fields):
        name = str(len(self.requests))
        extra = dict(extra) | ({"kv_transfer_params": dict(params)} if params else {}) or None
        request = EngineCoreRequest(
            request_id=name,
            prompt_token_ids=list(prompt),
            sampling_params=SamplingParams(max_tokens=count, extra_args=extra, **dict(sampling)),
            arrival_time=time.time(),
            data_parallel_rank=None,
            **dict.fromkeys(["mm_features", "pooling_params", "lora_request", "cache_salt"])
            | fields,
        )
        self.requests[name], self.tokens[name] = (prompt, count), []
        added = self.core.preprocess_add_request(request)
        self.core._handle_client_request(EngineCoreRequestType.ADD, added)
        return name

    def refuse(self, params):
        """What vLLM's front end sends for a request that it has answered with an error."""
        self.add([0], 1, params, abort_immediately=True)

    def hear_lookups(self, polls=float("inf")):
        """Real steps take longer than lookups, and these would not."""
        fanout = self.scheduler.connector._scheduler._fanout
        while (fanout.collect() or fanout._open) and (polls := polls - 1) >= 0:
            time.sleep(0.001)

    def hear_copies(self):
        """The same for loads and saves, until one takes so long that the daemon must be paused."""
        worker = get_kv_transfer_group()._worker
        for job in [*worker._loads.values(), *worker._saves.values()] if worker else ():
            if self.hears_copies and job.done() and not job.exception():
                self.hears_copies = not wait(job.result(), 2).not_done

    def step(self):
        if self.hears_lookups and self.scheduler.connector:
            self.hear_lookups()
            self.hear_copies()
        if self.core.has_work():
            self.core._process_engine_step()
        else:
            self.core._notify_idle_state_callbacks()
        self.most_pages = max(self.most_pages, self.used_pages())
        while not self.core.output_queue.empty():
            _, outputs = self.core.output_queue.get()
            if stats := outputs.scheduler_stats:
                self.counts.update(stats.kv_connector_stats or {})
                self.counts["preemptions"] += stats.num_preempted_reqs
            for output in outputs.outputs:
                self._take(output)

    def until(self, condition, patience=20):
        deadline = time.monotonic() + patience
        while not condition():
            assert time.monotonic() < deadline, f"stuck: {self.scheduler.requests}"
            self.step()

    def finish(self, *names):
        self.until(lambda: all(name in self.ended for name in names))
        return [self.ended[name] for name in names]

    def control(self, method, *args):
        """Call one of the core's controls, and step until it has answered."""
        result = getattr(self.core, method)(*args)
        if isinstance(result, Future):
            self.until(result.done)
            return result.result()
        return result

    def settle(self):
        self.until(lambda: not self.core.has_work() and not self.used_pages())
        self.step()

    def forget(self):
        """Empty the engine's own prefix cache, and start the counts again."""
        self.settle()
        assert self.core.reset_prefix_cache()
        self.counts, self.most_pages = Counter(), 0

    def store(self, *prompts):
        """Leave these in kvd alone. Returns the parameters of a hand-off for each."""
        outputs = self.finish(*(self.add(prompt, 1, PREFILL) for prompt in prompts))
        self.forget()
        return [output.kv_transfer_params for output in outputs]

    def _take(self, output):
        name = output.request_id
        assert name not in self.ended
        self.tokens[name] += output.new_token_ids
        if output.finished:
            self.ended[name] = output
            prompt, count = self.requests[name]
            if output.finish_reason.name == "LENGTH":
                expected = continued(prompt, len(prompt) + count)[len(prompt) :]
                assert self.tokens[name] == expected, (self.tokens[name], expected)
            else:
                assert output.finish_reason.name == "ABORT" or output.error.code == "engine_paused"


def text(length, dice=random.Random(0)):  # noqa: B008
    """Tokens that no other call has given."""
    return dice.choices(range(3, 700), k=length)
