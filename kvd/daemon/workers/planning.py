"""Works out the plans of an intricate layout on a thread, so that a put or get finds them made.

It only fills caches. If the blocks change meanwhile, the request makes the plans that it lacks.
"""

from collections.abc import Iterable

from kvd.geometry.layout import Layout
from kvd.geometry.piece import Shape, cover, cut, layers_to_word
from kvd.geometry.plan import cpu_get_plan, plan_of
from kvd.geometry.region import Region
from kvd.geometry.shard import Want
from kvd.geometry.slots import frames_for

_MOST_MICROSECONDS = 4000


def is_intricate(region: Region, pages_per_key: int = 1) -> bool:
    """Whether a region's plans take too long for the event loop. Few models come near."""
    heads_and_tokens = region.heads.bit_count() + region.tokens.bit_count()
    took = 8 * region.layers.bit_count() + 10 * pages_per_key + 2 * heads_and_tokens
    return took > _MOST_MICROSECONDS


def plan_puts(
    layout: Layout,
    want: Want,
    blocks: Iterable[tuple[Shape, int]],
    dma_run: int | None,
    host_layout: str,
) -> None:
    """For blocks that have these shapes so far, and are to have these lengths."""
    for shape, length in blocks:
        layers = 0
        for missing in cover(layout.space, shape, want, length).missing:
            layers |= missing.layers
        for frame in frames_for(layout, host_layout, dma_run):
            own = frame.region._replace(layers=frame.region.layers & layers)
            if not (part := cut(layout.space, own, length)).empty:
                plan_of(layout, frame, part, True)
                layers_to_word(frame.region.layers, own.layers)


def plan_gets(
    layout: Layout, want: Want, blocks: Iterable[tuple[Shape, int]], dma_run: int | None
) -> None:
    """For blocks of these shapes and lengths."""
    for shape, length in blocks:
        for index, part in cover(layout.space, shape, want, length).parts:
            if dma_run:
                plan_of(layout, shape[index].frame, part, False)
            else:
                cpu_get_plan(layout, shape[index].frame, part)
