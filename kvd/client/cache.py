"""A worker's attached pages."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from kvd.client.arguments import LastBlocks, attached_layers, checked, key_list, page_array
from kvd.client.paths.direct import Path
from kvd.client.transfer import Transfer
from kvd.errors import Error, InvalidRequest
from kvd.geometry.limits import whole_number
from kvd.protocol.connection import running_future

if TYPE_CHECKING:
    from kvd.client.tensors import Pages


def failed(error: Error) -> "Future[Any]":
    future = running_future()
    future.set_exception(error)
    return future


class Cache:
    """A worker's attached pages, which it puts into the pool and gets from it.

    Every outcome, errors too, comes through a future. That ends only when nothing touches the
    pages any more. Until then, keep them as they are.
    """

    def __init__(self, pages: "Pages", path: Path, on_close: Callable[["Cache"], None]) -> None:
        self._pages: Pages | None = pages  # this keeps the tensors alive
        self._path: Path | None = path
        self._on_close = on_close
        self._pid = os.getpid()
        self._choice = path.choice
        self._is_abandoned = False
        self._last_blocks = LastBlocks()

    @property
    def path(self) -> str:
        """How the bytes travel: "shared", "cuda-vmm", "cuda-ipc" or "staged"."""
        return self._choice.name

    @property
    def path_reason(self) -> str:
        """Why it is this path, in words for a log."""
        return self._choice.reason

    def put(
        self,
        keys: Sequence[bytes],
        pages: Sequence[int],
        *,
        layers: Sequence[int] | None = None,
        tail: int | None = None,
        may_decline: bool = False,
    ) -> "Future[None]":
        """Store this worker's region of the blocks. `pages` is flat, in token order.

        With `may_decline`, a full pool may leave out the tail of a long new prompt, without error.
        """
        return self._submit(True, keys, pages, layers, tail, may_decline)

    def get(
        self,
        keys: Sequence[bytes],
        pages: Sequence[int],
        *,
        layers: Sequence[int] | None = None,
        tail: int | None = None,
    ) -> "Future[None]":
        """Fill pages with this worker's region of the blocks."""
        return self._submit(False, keys, pages, layers, tail)

    def close(self) -> None:
        """Wait for the requests in flight, then detach."""
        if (path := self._path) and os.getpid() == self._pid:
            path.close()
            self._pages = self._path = None
            self._on_close(self)

    def abandon(self) -> bool:
        """Detach at once, even from a paused daemon. Later requests fail, and `close` is still due.

        If it returns True, the pages of puts in flight may be used again: what they hold from now
        on is never stored. An older daemon cannot promise that. Gets keep their pages in any case.
        """
        if os.getpid() != self._pid:
            return False
        self._is_abandoned = True
        return path.abandon() if (path := self._path) else True

    def __enter__(self) -> "Cache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _submit(
        self,
        to_pool: bool,
        keys: Any,
        pages: Any,
        layers: Any,
        tail: Any,
        may_decline: bool = False,
    ) -> "Future[None]":
        path, attached = self._path, self._pages
        try:
            if not path or not attached or self._is_abandoned:
                raise InvalidRequest("the cache is closed; attach again")
            checked(may_decline, bool, "may_decline")
            if tail is not None:
                tail = whole_number("tail", tail, 1, attached.space.block_tokens)
            if layers is None:
                keys, pages = key_list(keys), page_array(pages)
            else:
                layers = attached_layers(attached.layout, layers)
                keys, pages = self._last_blocks.checked(keys, pages)
            return path.submit(Transfer(to_pool, keys, pages, layers, tail, may_decline))
        except Error as error:
            return failed(error)
