"""The route that vLLM's pages take between a GPU and the pool. It plans copies, and runs none."""

from typing import NamedTuple

import numpy as np
import torch

from kvd.bench.vllm_pages import DEFAULTS, Geometry
from kvd.copy.cuda.pinning import CHUNK_BYTES
from kvd.copy.cuda.routes import Buffers, Pinned, Terms, batches_of, shortest_direct_run
from kvd.daemon.config.settings import Settings
from kvd.geometry.layout import Layout
from kvd.geometry.piece import Piece, cover
from kvd.geometry.plan import Move, plan_of
from kvd.geometry.slots import frames_for

_PAGES = np.array([[2, 0]])  # of one key, and no neighbours
_POOL = Pinned(1 << 60, 1 << 30, CHUNK_BYTES)
_SETTINGS = Settings()
_TERMS = Terms(_SETTINGS.cuda_mover, _POOL, np.zeros(1, np.int64))

# (writer, reader): the defaults, engines that are set to other layouts, and changes of TP.
_CASES = [
    *((geometry, geometry) for geometry in DEFAULTS),
    (Geometry("bf16", 1, layout="LBNHC"),) * 2,
    (Geometry("fp8", 8, layout="BLHNC"),) * 2,
    (Geometry("bf16", 1), Geometry("bf16", 8)),
    (Geometry("bf16", 8), Geometry("bf16", 1)),
    (Geometry("bf16", 1, layout="LBNHC"), Geometry("bf16", 2)),
]


class Route(NamedTuple):
    name: str
    route: str
    run_bytes: int  # of the shortest DMA entry

    def line(self) -> str:
        return f"{self.name:<40} {self.route:<14} {self.run_bytes:>9,} bytes in a run"

    def fields(self) -> dict[str, object]:
        return self._asdict()


def run() -> list[Route]:
    return [route_of(writer, reader) for writer, reader in _CASES]


def route_of(writer: Geometry, reader: Geometry) -> Route:
    """Of the reader's get. If it is like the writer, of that one's put too."""
    writers = [_layout(writer, rank) for rank in range(writer.tp)]
    moves = moves_between(writers, _layout(reader, 0))
    name = writer.name if writer == reader else f"{writer.name} to {reader.name}"
    return Route(name, *route_taken(moves if writer == reader else moves[1:]))


def moves_between(writers: list[Layout], reader: Layout) -> list[tuple[Move, bool]]:
    """The first writer's put of one key, then the reader's get. Each is (move, to_pool)."""
    space, dma_run = reader.space, shortest_direct_run(_TERMS.long_run)
    frames = [f for layout in writers for f in frames_for(layout, _SETTINGS.host_layout, dma_run)]
    shape = tuple(Piece(frame, frame.region.layers, space.block_tokens) for frame in frames)
    plans = [(plan_of(writers[0], frames[0], frames[0].region, True), True)]
    for index, part in cover(space, shape, reader.want, space.block_tokens).parts:
        plans.append((plan_of(reader, frames[index], part, False), False))
    return [(Move(plan, np.array([_POOL.address]), _PAGES), to_pool) for plan, to_pool in plans]


def route_taken(moves: list[tuple[Move, bool]]) -> tuple[str, int]:
    batches = [batch for move, to_pool in moves for batch in batches_of(move, to_pool, _TERMS)]
    shortest = min(batch.steps(Buffers(0, 0)).copies[:, 2].min() for batch in batches)
    return " and ".join(sorted({batch.route for batch in batches})), int(shortest)


def _layout(geometry: Geometry, rank: int) -> Layout:
    return geometry.pages(rank, 3, lambda size: torch.empty(size, dtype=torch.uint8)).layout
