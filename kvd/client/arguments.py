"""Checks what a caller passes, as far as it must be right to be sent at all."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from kvd.errors import InvalidRequest
from kvd.geometry import limits
from kvd.geometry.layout import Layout
from kvd.geometry.model import Model, layer_numbers
from kvd.geometry.request import check_attached, check_key_sizes
from kvd.geometry.shard import Shard
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

Shards = Shard | Sequence[Shard] | None

_CHECKED_KEYS = 256


def checked(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise InvalidRequest(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def key_list(keys: Any) -> list[bytes]:
    try:
        listed: list[Any] = list(keys) if not isinstance(keys, bytes | str) else [None]
    except TypeError:
        listed = [None]
    limits.at_most(len(listed), limits.MAX_KEYS, "keys")
    if set(map(type, listed)) - {bytes}:
        if not all(isinstance(key, bytes | bytearray | memoryview) for key in listed):
            raise InvalidRequest("keys must be a list of bytes, as `model.keys` gives")
        listed = list(map(bytes, listed))
    check_key_sizes(set(map(len, listed)))
    return listed


def page_array(pages: Any) -> np.ndarray:
    try:
        array = np.array(_plain(pages))
    except (TypeError, ValueError):
        array = np.array(None)
    if array.ndim != 1 or (array.size and array.dtype.kind != "i"):
        raise InvalidRequest("pages must be one flat list of page numbers, in token order")
    limits.at_most(len(array), limits.MAX_PAGES, "pages")
    return array.astype(np.int64, copy=False)


class LastBlocks:
    """Checks keys and pages. Those that are equal to the last give the same objects, and sooner."""

    def __init__(self) -> None:
        self._last: tuple[list[bytes], list[int], np.ndarray] = [], [], page_array([])

    def checked(self, keys: Any, pages: Any) -> tuple[list[bytes], np.ndarray]:
        last_keys, last_pages, array = self._last
        if type(keys) is not list or type(pages) is not list:
            keys, pages = _listed(keys), _listed(_plain(pages))
        try:
            if type(keys) is type(pages) is list and keys == last_keys and pages == last_pages:
                return last_keys, array
        except (ValueError, RuntimeError):  # an array among them, or a tensor
            pass
        keys, array = key_list(keys), page_array(pages)
        self._last = keys, array.tolist(), array
        return keys, array


def _listed(items: Any) -> Any:
    return list(items) if isinstance(items, tuple | range) else items


def _plain(items: Any) -> Any:
    return items.tolist() if hasattr(items, "tolist") else items


def attached_layers(layout: Layout, layers: Any) -> tuple[int, ...]:
    if type(layers) is list and len(layers) == 1:  # the usual case, sooner
        (layer,) = layers
        if type(layer) is int and layer in layout.views:
            return (layer,)
    numbers = layer_numbers("layers", layers)
    check_attached(layout, numbers)
    return numbers


def model_message(model: Model) -> pb.Model:
    return wire.model_message(checked(model, Model, "model"))


def blocks_message(model: Model, keys: Sequence[bytes], shard: Shards) -> pb.Blocks:
    shards = [] if shard is None else shard if isinstance(shard, list | tuple) else [shard]
    if shard is not None and not shards:
        raise InvalidRequest("shard is an empty list; name a shard, or None for whole blocks")
    message = partial(
        pb.Blocks,
        model=model_message(model),
        shards=[wire.shard_message(checked(one, Shard, "a shard")) for one in shards],
    )
    if isinstance(keys, list | tuple) and _CHECKED_KEYS < len(keys) <= limits.MAX_KEYS:
        # To check each would take longer than the lookup. Protobuf refuses a wrong type, and the
        # daemon a wrong size.
        key_list(keys[:1])
        with suppress(TypeError):
            return message(keys=keys)
    return message(keys=key_list(keys))


def ticket_list(ticket: Any) -> list[str]:
    """One ticket or several, as a list. They may come from a user's request, so can be anything."""
    tickets = list(ticket) if isinstance(ticket, list | tuple) else [ticket]
    if not tickets or not all(isinstance(one, str) for one in tickets):
        raise InvalidRequest("a ticket is a lease's `ticket` string; give one, or a list of them")
    return [one.encode(errors="replace").decode() for one in tickets]
