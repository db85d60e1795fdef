"""Names a request's media by their contents.

vLLM's identifier proves nothing: it may be a client's uuid, or the hash of one.
"""

import secrets
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher

from kvd.connectors.common.background import BackgroundThread
from kvd.connectors.common.digests import digest
from kvd.geometry.key_chain import Medium

REMEMBERED = 1 << 16  # identifiers


def describe(item: Any, contents: str | None, by_identifier: bool = False) -> Medium:
    """One of vLLM's media items, for the keys. Unknown contents get a name that nothing else has.

    Only a hand-off can find the blocks of such a name. `by_identifier` is for an engine that takes
    encodings from elsewhere, unseen: the misuse of a uuid then harms only that uuid's users.
    """
    place = item.mm_position
    if contents and place.is_embed is not None:
        contents = digest([contents, place.is_embed.tolist()]).hex()
    identifier = item.identifier if by_identifier else None
    name = digest([identifier, contents]).hex() if contents else secrets.token_hex(32)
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

    def __init__(self, is_cached: Callable[[str], bool]) -> None:
        self._is_cached = is_cached
        self._known: OrderedDict[str, Encoding] = OrderedDict()

    def use(self, identifier: str, wanted: Encoding, in_pages: bool) -> Encoding:
        """What a request gets for an item. `in_pages`: the prefix cache gave it some of the KV."""
        is_forgotten = in_pages and identifier not in self._known
        known = self._known.setdefault(identifier, wanted)
        known.sound = known == wanted and not is_forgotten
        self._known.move_to_end(identifier)
        if len(self._known) > REMEMBERED:
            oldest = next(iter(self._known))
            if self._is_cached(oldest):
                self._known.move_to_end(oldest)
            else:
                del self._known[oldest]
        return known

    def forget_before(self, resets: int) -> None:
        """Forgets earlier weights' encodings, whose cache is empty. `Origins` has the pages."""
        self._known = OrderedDict(item for item in self._known.items() if item[1].resets == resets)
