"""Names a request's media by their contents.

vLLM's identifier proves nothing: it may be a client's uuid, or the hash of one.
"""

import secrets
import weakref
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher

from kvd.connectors.common.background import BackgroundThread
from kvd.connectors.common.digests import digest
from kvd.connectors.common.key_chain import Medium

REMEMBERED = 1 << 16  # identifiers


def describe(item: Any, contents: str | None) -> Medium:
    """One of vLLM's media items, for the keys. Unknown contents get a name that nothing else has.

    Only a hand-off can find the blocks of such a name.
    """
    place = item.mm_position
    if contents and place.is_embed is not None:
        contents = digest([contents, place.is_embed.tolist()]).hex()
    # With the identifier in it, a client that misuses a uuid can harm only that uuid's users.
    name = digest([item.identifier, contents]).hex() if contents else secrets.token_hex(32)
    return Medium(place.offset, place.length, item.modality, contents, name)


class MediaHasher:
    """Hashes processed media on a thread of its own, once for each object in vLLM's cache."""

    def __init__(self, multimodal_config: Any) -> None:
        self._algorithm = getattr(multimodal_config, "mm_hasher_algorithm", "blake3")
        # With this cache, the scheduler sees only addresses in shared memory.
        self._blind = getattr(multimodal_config, "mm_processor_cache_type", None) == "shm"
        self._background = BackgroundThread("kvd-media")
        self._hashes: dict[int, Future] = {}

    def start(self, item: Any) -> Future | None:
        data = item.data
        if not data or self._blind or getattr(item, "is_metadata_only", False):
            return None
        if id(data) not in self._hashes:
            self._hashes[id(data)] = self._background.submit(self._hash, data.get_data())
            weakref.finalize(data, self._hashes.pop, id(data))
        return self._hashes[id(data)]

    def close(self) -> None:
        self._background.stop()

    def _hash(self, tensors: dict[str, Any]) -> str:
        return MultiModalHasher.hash_kwargs(self._algorithm, **tensors)


@dataclass
class Encoding:
    """What the engine's encoder and prefix caches may hold under one identifier."""

    source: tuple[str | None, str | None]  # the contents, and the adapter that encodes them
    resets: int  # the keys' count, which stands for the weights
    sound: bool = True


class Encodings:
    """Notices when an identifier comes to stand for something else."""

    def __init__(self) -> None:
        self._known: OrderedDict[str, Encoding] = OrderedDict()

    def use(self, identifier: str, wanted: Encoding) -> Encoding:
        known = self._known.setdefault(identifier, wanted)
        known.sound = known == wanted
        self._known.move_to_end(identifier)
        if len(self._known) > REMEMBERED:
            self._known.popitem(last=False)
        return known

    def forget_before(self, resets: int) -> None:
        """Forgets earlier weights' encodings, whose cache is empty. `Origins` has the pages."""
        self._known = OrderedDict(item for item in self._known.items() if item[1].resets == resets)
