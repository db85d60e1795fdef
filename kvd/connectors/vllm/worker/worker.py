"""The worker's half: it attaches its pages, and runs the copies that the scheduler orders."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import torch

import kvd
from kvd.connectors.common.background import BackgroundThread, Connection
from kvd.connectors.common.leases import Leases
from kvd.connectors.common.logs import FailureLog, log
from kvd.connectors.common.reporter import Reporter
from kvd.connectors.vllm.messages import Copy, Plan, Report, Rule, Step
from kvd.connectors.vllm.scheduler.copies.block_tables import ceil_div
from kvd.connectors.vllm.settings import Settings
from kvd.connectors.vllm.worker import gpu
from kvd.connectors.vllm.worker.comparison import Comparer, Rounding
from kvd.connectors.vllm.worker.pages import Pages
from kvd.connectors.vllm.worker.watcher import ModelWatcher


class Worker:
    """Runs one rank's part of each `Step`, and reports what has ended.

    All methods are for the thread that runs the model. Only `detach` waits for the daemon.
    """

    def __init__(
        self,
        settings: Settings,
        rank: int,
        pages: list[Pages],
        zeroes: bool,
        watcher: ModelWatcher | None = None,
        rounding: Rounding | None = None,
    ) -> None:
        self._watcher = watcher
        self._settings, self._rank, self._pages, self._zeroes = settings, rank, pages, zeroes
        self._connection = Connection(settings.socket)
        self._background = BackgroundThread("kvd-attach")
        self._comparer = rounding and Comparer(pages, rounding, self._connection, self._background)
        self._plan: Plan | None = None
        self._block_tokens = 0
        self._shares: dict[tuple[int, int], tuple[int, ...]] = {}
        self._caches: list[kvd.Cache] | None = None
        self._leases: Leases | None = None
        self._reporter: Reporter | None = None
        # Each job is a future of its copies' futures: it may have to wait for the attachment.
        self._loads: dict[str, Future] = {}
        self._load_blocks: dict[str, list[int]] = {}
        self._saves: dict[int, Future] = {}
        self._failures = {"get": FailureLog("loads"), "put": FailureLog("saves")}

    def start_loads(self, step: Step) -> None:
        if step.plan is not None:
            self._adopt(step.plan)
        if self._leases:
            for call in step.lease_calls:
                self._leases.submit(call)
        if self._reporter and self._rank == 0:
            for tokens in step.tokens:
                self._reporter.add(tokens)
        outdated = self._watcher.begin(step) if self._watcher else set()
        for request_id, load in step.loads.items():
            job = _refuse() if request_id in outdated else self._start("get", load.copies)
            self._loads[request_id] = job
            self._load_blocks[request_id] = load.blocks

    def start_saves(self, step: Step) -> None:
        outdated = self._watcher and self._watcher.unacked_changes(step)
        for number, copies in step.saves.items():
            self._saves[number] = _refuse() if outdated else self._start("put", copies)
        if self._comparer:
            self._comparer.start(self._plan, step.checks, skip=bool(outdated))

    def ended_loads(self) -> dict[str, list[int]]:
        """The loads that have ended, each with the blocks that it has spoilt if it failed."""
        ended = {}
        for request_id, succeeded in self._ended("get", self._loads):
            blocks = self._load_blocks.pop(request_id)
            ended[request_id] = [] if succeeded else blocks
        return ended

    def report(self) -> Report | None:
        answers = self._leases.answers() if self._leases else []
        saves = list(self._ended("put", self._saves))
        events = self._watcher.events() if self._watcher else []
        verdicts = self._comparer.verdicts() if self._comparer else []
        if not (answers or saves or events or verdicts):
            return None
        return Report(answers, saves, events, verdicts=verdicts)

    def attach(self) -> None:
        if self._plan is not None:
            self._background.submit(self._attach)

    def detach(self) -> None:
        """Detaches the pages, and returns once the daemon can no longer touch them."""
        self._background.submit(self._detach).result()

    def close(self) -> None:
        if self._leases:
            self._leases.close()
        if self._reporter:
            self._reporter.close()
        if self._watcher:
            self._watcher.close()
        # A stalled daemon must not hold up the exit. It keeps its own mapping of the pages.
        wait([self._background.submit(self._connection.close)], self._settings.timeout)
        self._background.stop()

    def _adopt(self, plan: Plan) -> None:
        self._plan, self._block_tokens, self._shares = plan, plan.model.block_tokens, plan.shares
        settings = self._settings
        name = settings.node()
        node = plan.nodes.get(name)
        if node and node.leader == self._rank and name != plan.scheduler_node:
            self._leases = Leases(
                settings.socket, settings.timeout, plan.model, node.shards, node.reused
            )
            self._reporter = Reporter(
                settings.socket, settings.timeout, plan.model, plan.description
            )
        self.attach()

    def _attach(self) -> list[kvd.Cache]:
        if self._caches is None and self._plan is not None:
            client, plan = self._connection.client(), self._plan
            with contextlib.ExitStack() as undo:
                caches = []
                for pages in self._pages:
                    cache = client.attach(
                        plan.model,
                        pages.tensors,
                        layout=pages.layout,
                        shard=pages.part.shard,
                        group=plan.groups[pages.part.kind],
                        cuda_vmm=gpu.uses_vmm(self._settings),
                    )
                    undo.callback(cache.close)
                    caches.append(cache)
                undo.pop_all()
            self._caches = caches
            for path, reason in {(cache.path, cache.path_reason) for cache in caches}:
                log.info("kvd: attached (%s): %s", path, reason)
        return self._caches or []

    def _detach(self) -> None:
        caches, self._caches = self._caches, None
        for cache in caches or ():
            cache.close()

    def _start(self, verb: str, copies: list[Copy]) -> Future:
        job: Future = Future()
        if not copies:
            job.set_exception(MemoryError("the engine has no place for this load"))
        elif self._caches is not None:
            job.set_result(self._copy(self._caches, verb, copies))
        else:
            # Copies come after the work on the caller's stream, so that must be the model's.
            on_device = any(not _flatten(pages.tensors)[0].is_cpu for pages in self._pages)
            stream = torch.accelerator.current_stream() if on_device else None
            job = self._background.submit(self._attach_and_copy, stream, verb, copies)
        return job

    def _attach_and_copy(self, stream: Any, verb: str, copies: list[Copy]) -> list[Future]:
        caches = self._attach()
        if stream is not None:
            # Never restored: going back to the thread's default would make a context on device 0.
            torch.accelerator.set_stream(stream)
        return self._copy(caches, verb, copies)

    def _copy(self, caches: list[kvd.Cache], verb: str, copies: list[Copy]) -> list[Future]:
        """Starts the copies. It never raises, since those that did start must be waited for."""
        futures = []
        for copy in copies:
            for index, (pages, cache) in enumerate(zip(self._pages, caches, strict=True)):
                share = self._shares.get((self._rank, index)) if verb == "put" else None
                if pages.part.table != copy.table or share == ():
                    continue
                try:
                    if verb == "get" and copy.tail and self._zeroes:
                        _zero(pages, copy.blocks[-1])
                    numbers = kernel_pages(pages, copy, self._block_tokens)
                    save = partial(cache.put, may_decline=copy.may_decline)
                    move = save if verb == "put" else cache.get
                    futures.append(move(copy.keys, numbers, layers=share, tail=copy.tail))
                except Exception as error:
                    futures.append(Future())
                    futures[-1].set_exception(error)
        return futures

    def _ended(self, verb: str, jobs: dict[Any, Future]) -> Iterator[tuple[Any, bool]]:
        for name, job in list(jobs.items()):
            if not job.done():
                continue
            futures = [job] if job.exception() else job.result()
            if all(future.done() for future in futures):
                del jobs[name]
                error = next(filter(None, (future.exception() for future in futures)), None)
                self._failures[verb].note(error)
                yield name, error is None


def kernel_pages(pages: Pages, copy: Copy, block_tokens: int) -> list[int]:
    """The copy's blocks as this rank's pages, of which a tail takes only as many as it fills."""
    if pages.part.rule is Rule.HANDOFF:
        return [copy.blocks[pages.part.page]]
    numbers = [block * pages.split + i for block in copy.blocks for i in range(pages.split)]
    if copy.tail is None:
        return numbers
    (rank, ranks), turn = pages.part.shard.dcp, pages.part.shard.interleave
    rounds, rest = divmod(copy.tail, ranks * turn)
    own = rounds * turn + min(max(rest - rank * turn, 0), turn)
    tokens = (len(copy.keys) - 1) * block_tokens // ranks + own
    return numbers[: ceil_div(tokens, pages.page_tokens)]


def _refuse() -> Future:
    job: Future = Future()
    job.set_exception(LookupError("the weights or an adapter changed after their keys were made"))
    return job


def _flatten(tensors: list[Any]) -> list[torch.Tensor]:
    return [view for entry in tensors for view in (entry if isinstance(entry, tuple) else [entry])]


@torch.inference_mode()
def _zero(pages: Pages, block: int) -> None:
    """Zeroes a block that a load fills only in part.

    Where layers of two types overlay each other, a used page may read as NaN past the tail.
    vLLM zeroes new pages for that reason, but leaves those that are being loaded to the connector.
    """
    for tensor in _flatten(pages.tensors):
        tensor[block * pages.split : (block + 1) * pages.split].zero_()
