"""Checks a put's or a get's arguments against the layout, before anything is copied."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvd.errors import InvalidRequest
from kvd.geometry import limits
from kvd.geometry.layout import Layout
from kvd.geometry.region import bits, members
from kvd.geometry.shard import Want


class Request(NamedTuple):
    want: Want
    pages: np.ndarray  # int64 [key, page]; a short last block is padded with pages never used
    last_length: int  # tokens in the last block


def check_key_sizes(sizes: set[int]) -> None:
    if sizes and not 1 <= min(sizes) <= max(sizes) <= limits.MAX_KEY_BYTES:
        size = min(sizes) if min(sizes) < 1 else max(sizes)
        raise InvalidRequest(f"a key has {size} bytes; keys have 1 to {limits.MAX_KEY_BYTES}")


def check_attached(layout: Layout, layers: Sequence[int]) -> None:
    if unknown := [layer for layer in layers if layer not in layout.views]:
        raise InvalidRequest(
            f"layers {unknown[:8]} are not attached; "
            f"give global numbers among {members(layout.region.layers).tolist()}"
        )


def request_of(
    layout: Layout,
    keys: int,
    pages: np.ndarray,
    layers: Sequence[int] | None,
    tail: int | None,
    to_pool: bool,
) -> Request:
    length = layout.space.block_tokens
    if tail is not None:
        length = limits.whole_number("tail", tail, 1, length)
    per_key = layout.pages_per_key
    last = per_key if tail is None else layout.pages_for(length)
    expected = (keys - 1) * per_key + last if keys else 0
    if len(pages) != expected:
        raise InvalidRequest(
            f"{len(pages)} pages are given for {keys} keys; give {expected}: {per_key} a key"
            + ("" if tail is None else f", and {last} for a tail of {tail} tokens")
        )
    _check_pages(layout, pages, to_pool)
    if last < per_key and keys:
        pages = np.concatenate([pages, np.zeros(per_key - last, np.int64)])
    return Request(_want(layout, layers), pages.reshape(keys, per_key), length)


def _check_pages(layout: Layout, pages: np.ndarray, to_pool: bool) -> None:
    if not len(pages):
        return
    ordered = np.sort(pages) if len(pages) > 1 else pages
    if ordered[0] < 0 or ordered[-1] >= layout.page_count:
        raise InvalidRequest(
            f"page {ordered[0] if ordered[0] < 0 else ordered[-1]} is out of range; "
            f"the tensors have pages 0 to {layout.page_count - 1}"
        )
    if to_pool:
        return
    if len(pages) > 1 and len(twice := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise InvalidRequest(f"page {twice[0]} is named twice in a get; give each key its own")
    if layout.aliased:
        raise InvalidRequest(
            "the tensors share memory (one is repeated or expanded), so a get would overwrite "
            "itself; give each layer and page memory of its own"
        )


def _want(layout: Layout, layers: Sequence[int] | None) -> Want:
    if layers is None:
        return layout.want
    check_attached(layout, layers)
    return Want(layout.region._replace(layers=bits(layers)), layout.want.packing)
