"""The keys of a request's blocks. Each covers its tokens, its media and the key before it.

docs/keys.md specifies them. Stored blocks depend on every byte that is hashed here.
"""

import bisect
import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvd.errors import InvalidRequest

if TYPE_CHECKING:
    from kvd.geometry.model import Model

TOKEN_BYTES = 8
_OFFSET = attrgetter("offset")


class Medium(NamedTuple):
    """An image, a sound or a video, at the place of its tokens in a prompt."""

    offset: int
    length: int
    modality: str
    contents: str | None  # the hash of the encoder's input
    name: str  # tells items apart where their contents do not


def request_salt(
    *,
    cache_salt: str | None = None,
    adapter: Any = None,
    epoch: str = "",
    fields: Mapping[str, Any] | None = None,
) -> bytes:
    """The salt for all that shapes every block of a request, as JSON data. A plain one has none.

    `epoch` names the weights after an update. `fields` are the request's other settings that may
    shape its KV.
    """
    parts = {
        "cache_salt": cache_salt,
        "adapter": adapter,
        "epoch": epoch or None,
        "fields": fields or None,
    }
    given = {name: value for name, value in parts.items() if value is not None}
    return hash_json(given) if given else b""


class KeyChain:
    """One request's keys. `tokens` is the engine's own list, and may grow but not change.

    `lookahead` is how many of the tokens after it a position's KV depends on, as in a draft layer.
    Without that and media, the keys are those of `Model.keys`.
    """

    def __init__(
        self,
        model: "Model",
        tokens: Sequence[int],
        salt: bytes = b"",
        lookahead: int = 0,
        media: Sequence[Medium] = (),
    ) -> None:
        self._size, self._tokens, self.lookahead = model.block_tokens, tokens, lookahead
        self._root = root_key(model._identity, salt)
        self._media = sorted(media, key=_OFFSET)
        self._keys: list[bytes] = []  # of full blocks

    def keys(self, tokens: int) -> list[bytes]:
        """The keys of the first `tokens` tokens. The last may be that of a short block."""
        full = tokens // self._size
        if len(self._keys) < full:
            self._keys += self._between(len(self._keys), full * self._size)
        return self._keys[:full] + (self._between(full, tokens) if tokens % self._size else [])

    def _between(self, first: int, end: int) -> list[bytes]:
        """The keys from block `first` up to token `end`."""
        size, start = self._size, first * self._size
        key = self._keys[first - 1] if first else self._root
        data = token_bytes(self._tokens[start:end])
        if not (self._media or self.lookahead):
            return next_keys(key, data, size)
        keys = []
        for at in range(start, end, size):
            if context := self._context(at, min(at + size, end)):
                key = sha256(b"with:" + key + hash_json(context)).digest()
            block = data[(at - start) * TOKEN_BYTES : (at - start + size) * TOKEN_BYTES]
            (key,) = next_keys(key, block, size)
            keys.append(key)
        return keys

    def _context(self, start: int, end: int) -> dict[str, list] | None:
        """What shapes a block besides its tokens and the blocks before it."""
        reach = end + self.lookahead
        # An image counts from the block where it starts, so the text before it is still shared.
        first, last = (bisect.bisect_left(self._media, at, key=_OFFSET) for at in (start, reach))
        if first == last and not self.lookahead:
            return None
        return {"media": self._media[first:last], "next": list(map(int, self._tokens[end:reach]))}


def root_key(identity: bytes, salt: bytes) -> bytes:
    """What stands before the first block's key."""
    if not isinstance(salt, bytes | bytearray):
        raise InvalidRequest(f"salt is a {type(salt).__name__}; give bytes")
    return sha256(b"salt:" + identity + salt).digest()


def next_keys(key: bytes, data: bytes, block_tokens: int) -> list[bytes]:
    """The keys that follow `key`, for the blocks of `token_bytes`. The last may be short."""
    step, keys = TOKEN_BYTES * block_tokens, []
    for start in range(0, len(data), step):
        key = sha256(b"next:" + key + data[start : start + step]).digest()
        keys.append(key)
    return keys


def token_bytes(token_ids: Any) -> bytes:
    try:
        tokens = np.asarray(token_ids.cpu() if hasattr(token_ids, "cpu") else token_ids)
        if tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not tokens.size):
            return tokens.astype("<i8").tobytes()
    except (TypeError, ValueError):
        pass
    raise InvalidRequest("token_ids must be one flat sequence of 64-bit whole numbers")


def hash_json(value: Any, in_parts: bool = False) -> bytes:
    """The SHA-256 of a value's JSON, which delimits each field, so no value can pose as another.

    `in_parts` gives the same more slowly, and lets other threads have the GIL meanwhile.
    """
    encoder, digest = json.JSONEncoder(sort_keys=True), sha256()
    for part in encoder.iterencode(value) if in_parts else [encoder.encode(value)]:
        digest.update(part.encode())
    return digest.digest()
