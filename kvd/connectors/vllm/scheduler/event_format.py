"""Describes kvd's blocks in vLLM's KV events, field for field as vLLM describes its own pages."""

import itertools
from array import array
from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_utils

from kvd.connectors.common.announcer import Run

MEDIA = "CPU", "STORAGE"  # by tier
DYNAMO_SALT = "dynamo-cache-salt:"  # its workers put this before a request's salt


class _SaltedBlockStored(kv_events.BlockStored, tag="BlockStored"):  # type: ignore[call-arg]
    """Repeats a salt, which vLLM gives only with a prompt's first page.

    Dynamo infers it from the parent, but not for `STORAGE`, nor once any tier has lost the parent.
    """

    cache_salt: str | None = None


class RoutedGroup(NamedTuple):
    """The one of vLLM's cache groups under which blocks are announced."""

    number: int
    kind: str
    window: int | None
    span: int  # the tokens of a page


class Content(NamedTuple):
    """What a `BlockStored` needs of one of kvd's blocks, long after its request has gone."""

    tokens: array  # with the lookahead after them
    extra_keys: list[tuple | None] | None  # for each page, if any has some
    lora_id: int | None
    lora_name: str | None
    salt: str | None


class Prompt:
    """A request's blocks of `size` tokens, as vLLM's `pool` names its pages of `span` tokens."""

    def __init__(self, request: Any, pool: Any, size: int, span: int) -> None:
        self._request, self._pool, self._size, self._span = request, pool, size, span
        self._medium = 0  # the first that the next page may hold, as pages are asked for in order

    def hashes(self, index: int) -> tuple[Hashable, ...]:
        # A page that spans several hashes goes by the last.
        each, per_page = (n // self._pool.hash_block_size for n in (self._size, self._span))
        own = self._request.block_hashes[index * each : (index + 1) * each]
        return tuple(map(kv_cache_utils.maybe_convert_block_hash, own[per_page - 1 :: per_page]))

    def content(self, index: int) -> Content:
        request, lora = self._request, self._request.lora_request
        start, end, extra_keys = index * self._size, (index + 1) * self._size, []
        for at in range(start, end, self._span):
            extra, self._medium = self._pool.generate_event_extra_keys(
                request, at, at + self._span, self._medium
            )
            extra_keys.append(extra)
        return Content(
            array("i", request.all_token_ids[start : end + self._pool.num_hash_lookahead_tokens]),
            kv_cache_utils.to_event_extra_keys(extra_keys) if any(extra_keys) else None,
            lora.adapter_id if lora else None,
            lora.name if lora else None,
            request.cache_salt,
        )


def stored(run: Run, group: RoutedGroup) -> kv_events.BlockStored:
    pages, span = len(run.blocks[0].hashes), group.span
    contents: list[Content] = [block.content for block in run.blocks]
    hashes = list(itertools.chain.from_iterable(block.hashes for block in run.blocks))
    tokens, extra_keys = array("i"), []
    for content in contents:
        tokens += content.tokens[: pages * span]
        extra_keys += content.extra_keys or [None] * pages
    start, end = run.known * span, len(tokens)
    tokens += contents[-1].tokens[pages * span :]
    lookahead, ends = len(tokens) - end, range(start + span, end + 1, span)
    ahead = [tokens[at : at + lookahead].tolist() for at in ends] if lookahead else None
    salt, make = contents[0].salt, kv_events.BlockStored
    if salt and salt.startswith(DYNAMO_SALT):
        make = partial(_SaltedBlockStored, cache_salt=salt.removeprefix(DYNAMO_SALT))
    return make(
        block_hashes=hashes[run.known :],
        parent_block_hash=run.parent,
        token_ids=tokens[start:end].tolist(),
        block_size=span,
        lora_id=contents[0].lora_id,
        medium=MEDIA[run.tier],
        lora_name=contents[0].lora_name,
        extra_keys=extra_keys[run.known :],
        group_idx=group.number,
        kv_cache_spec_kind=group.kind,
        kv_cache_spec_sliding_window=group.window,
        lookahead_token_ids=ahead,
    )


def removed(withdrawn: list[list[Hashable]], group: RoutedGroup) -> list[kv_events.BlockRemoved]:
    """An event for each tier that loses some hashes."""
    return [
        kv_events.BlockRemoved(block_hashes=hashes, medium=medium, group_idx=group.number)
        for medium, hashes in zip(MEDIA, withdrawn, strict=True)
        if hashes
    ]
