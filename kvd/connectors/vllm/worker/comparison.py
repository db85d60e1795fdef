"""The workers' half of `verify`: it compares stored blocks with pages that the engine computed."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch
from vllm.platforms import current_platform

import kvd
from kvd.connectors.common.background import BackgroundThread, Connection
from kvd.connectors.common.logs import FailureLog, log
from kvd.connectors.vllm.messages import Check, Difference, Plan, Verdict
from kvd.connectors.vllm.worker.pages import Pages

# How far a layer's keys or values in one block may be off, as a share of their norm. Rounding
# errors grow from layer to layer.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.04, torch.bfloat16: 0.15}
QUANTIZED_TOLERANCE = 0.3


class Rounding(NamedTuple):
    """How an engine's KV is read as numbers, and how far two runs of it may be apart."""

    tolerance: float
    fp8: torch.dtype | None = None  # what pages of single bytes hold

    @classmethod
    def of(cls, config: Any) -> "Rounding":
        model, kv_dtype = config.model_config, config.cache_config.cache_dtype
        if "fp8" in kv_dtype:
            fp8 = torch.float8_e5m2 if kv_dtype == "fp8_e5m2" else current_platform.fp8_dtype()
            return cls(QUANTIZED_TOLERANCE, fp8)
        if model.quantization:
            return cls(QUANTIZED_TOLERANCE)
        return cls(TOLERANCES.get(model.dtype, QUANTIZED_TOLERANCE))


class Comparer:
    """Runs one rank's checks on the thread that attaches its pages, so a detach waits for them."""

    def __init__(
        self,
        pages: list[Pages],
        rounding: Rounding,
        connection: Connection,
        background: BackgroundThread,
    ) -> None:
        self._pages = [part for part in pages if part.part.is_compared]
        self._rounding, self._connection, self._background = rounding, connection, background
        self._checks: dict[int, Future] = {}
        self._failures = FailureLog("checks of stored blocks")
        # For each of `_pages`, once it is needed: host memory for one block, and its attachment.
        self._scratch: dict[int, tuple[kvd.Cache, list[Any]]] = {}

    def start(self, plan: Plan | None, checks: list[Check], skip: bool = False) -> None:
        """Starts checks, on the model's thread after the forward pass. `skip` compares nothing."""
        for check in checks:
            if skip:
                check = check._replace(blocks={table: [] for table in check.blocks})
            on_device = any(not _views(part.tensors[0])[0].is_cpu for part in self._pages)
            stream = torch.accelerator.current_stream() if on_device else None
            self._checks[check.number] = self._background.submit(self._run, stream, plan, check)

    def verdicts(self) -> list[Verdict]:
        """A verdict for each check that has ended. One that failed has compared nothing."""
        verdicts = []
        for number in [number for number, job in self._checks.items() if job.done()]:
            job = self._checks.pop(number)
            self._failures.note(job.exception())
            verdicts.append(Verdict(number, [], []) if job.exception() else job.result())
        return verdicts

    @torch.inference_mode()
    def _run(self, stream: Any, plan: Plan, check: Check) -> Verdict:
        if stream is not None:  # reading the pages must come after the forward pass
            torch.accelerator.set_stream(stream)
        compared, differences = set(), []
        for place, part in enumerate(self._pages):
            for index, blocks in enumerate(check.blocks[part.part.table]):
                with contextlib.suppress(kvd.Miss):  # evicted, or dropped by another rank
                    for layer, error in self._errors(plan, place, check.keys[index], blocks):
                        compared.add(index)
                        if not error <= (limit := self._rounding.tolerance):  # NaN differs too
                            differences.append(Difference(index, layer, error, limit))
                            break
        if differences:
            try:
                self._connection.client().remove(plan.model, check.keys[min(differences).block :])
            except kvd.Error as error:
                log.error("kvd: wrong blocks stay in the pool until `kvd clear`: %s", error)
        return Verdict(check.number, sorted(compared), differences)

    def _errors(
        self, plan: Plan, place: int, key: bytes, blocks: list[int | None]
    ) -> Iterator[tuple[int, float]]:
        """For each layer, how far the stored block is from the engine's `blocks`."""
        part, steps = self._pages[place], range(self._pages[place].split)
        known = [(at, block) for at, block in enumerate(blocks) if block is not None]
        if not known:
            return
        theirs = [at * part.split + step for at, _ in known for step in steps]
        ours = [block * part.split + step for _, block in known for step in steps]
        count = len(blocks) * part.split
        if place not in self._scratch:
            self._scratch[place] = self._attach(plan, part, count)
        cache, scratch = self._scratch[place]
        cache.get([key], range(count)).result()
        layers = part.part.shard.layers or ()
        for layer, stored, computed in zip(layers, scratch, part.tensors, strict=True):
            for pair in zip(
                self._read(stored, part.layout, theirs),
                self._read(computed, part.layout, ours),
                strict=True,
            ):
                yield layer, _relative_error(*pair)

    def _attach(self, plan: Plan, part: Pages, count: int) -> tuple[kvd.Cache, list[Any]]:
        views = _views(part.tensors[0])
        shape = (len(part.tensors), len(views), count, *views[0].shape[1:])
        memory = kvd.shared_empty(shape, dtype=views[0].dtype)
        tensors = [tuple(layer) if len(views) > 1 else layer[0] for layer in memory]
        cache = self._connection.client().attach(
            plan.model,
            tensors,
            layout=part.layout,
            shard=part.part.shard,
            group=plan.groups[part.part.kind],
        )
        return cache, tensors

    def _read(self, entry: Any, layout: str, pages: list[int]) -> list[torch.Tensor]:
        """A layer's keys, then its values: apart, since large keys would hide wrong values."""
        planes = [torch.stack([view[page] for page in pages]).cpu() for view in _views(entry)]
        if planes[0].dtype == torch.uint8 and self._rounding.fp8:
            planes = [plane.view(self._rounding.fp8) for plane in planes]
        planes = [plane.float() for plane in planes]
        if "K" in layout:
            return list(planes[0].unbind(layout.index("K")))
        return planes if len(planes) > 1 else list(planes[0].chunk(2, dim=-1))


def _views(entry: Any) -> tuple[torch.Tensor, ...]:
    return entry if isinstance(entry, tuple) else (entry,)


def _relative_error(stored: torch.Tensor, computed: torch.Tensor) -> float:
    """The norm of the difference over that of `computed`, leaving out where that overflowed."""
    finite = computed.isfinite()
    difference = torch.where(finite, stored - computed, 0).norm()
    return float(difference / torch.where(finite, computed, 0).norm().clamp(min=1e-20))
