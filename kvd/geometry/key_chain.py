"""The keys of a request's blocks. Each covers its tokens, its media and the key before it."""

import bisect
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import kvd
from kvd.connectors.common.digests import digest

_OFFSET = attrgetter("offset")


class Medium(NamedTuple):
    """An image, a sound or a video, at the place of its tokens in a prompt."""

    offset: int
    length: int
    modality: str
    contents: str | None  # the hash of the encoder's input
    name: str  # what joins the key


def chain_root(epoch: str, adapter: Any, salt: str | None, fields: Mapping[str, Any]) -> bytes:
    """The start of a chain: all that shapes every block of a request, as JSON data.

    `epoch` names the weights after an update, and is "" for those that the model's name stands for.
    `fields` are the request's other settings that may shape its KV, by dotted path.
    """
    return digest({"epoch": epoch, "adapter": adapter, "salt": salt, **fields})


class KeyChain:
    """One request's keys. `tokens` is the engine's own list, and may grow but not change.

    `lookahead` is how many of the tokens after it a position's KV depends on, as in a draft layer.
    """

    def __init__(
        self,
        model: kvd.Model,
        tokens: Sequence[int],
        root: bytes,
        lookahead: int = 0,
        media: Sequence[Medium] = (),
    ) -> None:
        self._model, self._tokens, self._root, self.lookahead = model, tokens, root, lookahead
        self._media = sorted(media, key=_OFFSET)
        self._keys: list[bytes] = []

    def keys(self, tokens: int) -> list[bytes]:
        """The keys of the first `tokens` tokens. The last may be that of a short block."""
        size = self._model.block_tokens
        full = tokens // size
        while len(self._keys) < full:
            self._keys.append(self._key(len(self._keys), (len(self._keys) + 1) * size))
        return self._keys[:full] + ([self._key(full, tokens)] if tokens % size else [])

    def _key(self, index: int, end: int) -> bytes:
        start, reach = index * self._model.block_tokens, end + self.lookahead
        tokens = self._tokens[start:reach]
        salt = self._keys[index - 1] if index else self._root
        # An image counts from the block where it starts, so the text before it is still shared.
        first, last = (bisect.bisect_left(self._media, at, key=_OFFSET) for at in (start, reach))
        if last > first or self.lookahead:
            salt += digest([self._media[first:last], list(tokens[end - start :])])
        return self._model.keys(tokens[: end - start], salt=salt, partial=True)[0]
