"""What engines have said of their models, and the files in which that outlasts a restart.

The files serve people alone: no block depends on them, so one that fails is only logged.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from kvd.errors import InvalidRequest
from kvd.geometry.model import Model, spaces_of, tenant_of
from kvd.protocol.hits import MAX_PARTS, MAX_TEXT
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger(__name__)

_MAX_FILE = 64 << 20
_PAUSE = 0.1  # seconds between two writes

_Text = Annotated[str, Field(max_length=MAX_TEXT)]


class Description(BaseModel, frozen=True):
    """One tenant's model, in words."""

    tenant: str
    model: str
    block_tokens: int
    spaces: dict[str, str] = Field(min_length=1)  # each one's group, by its identity in hex
    title: _Text = ""
    parts: dict[_Text, _Text] = {}

    @property
    def key(self) -> str:
        return min(self.spaces)


_FILE = TypeAdapter(list[Description])


def key_of(model: Model) -> str:
    """The `key` of the model's description."""
    return min(space.identity for space in spaces_of(model)).hex()


def description_of(model: Model, request: pb.DescribeRequest) -> Description:
    refusal = InvalidRequest(
        f"a description has at most {MAX_PARTS} parts, and texts of {MAX_TEXT} characters; "
        "give the digest of what is longer"
    )
    if len(request.parts) > MAX_PARTS:
        raise refusal
    try:
        return Description(
            tenant=tenant_of(model),
            model=model.name,
            block_tokens=model.block_tokens,
            spaces={space.identity.hex(): space.group_name for space in spaces_of(model)},
            title=request.title,
            parts={part.name: part.value for part in request.parts},
        )
    except ValidationError:
        raise refusal from None


class DescriptionFile:
    """A file with its own thread, since a drive may hang. `on_read` runs on the event loop."""

    def __init__(self, path: Path, on_read: Callable[[list[Description]], None]) -> None:
        self._path = path
        self._latest: Sequence[Description] = ()
        self._changed = threading.Event()
        arguments = asyncio.get_running_loop(), on_read
        threading.Thread(target=self._run, args=arguments, name="models", daemon=True).start()

    def write(self, descriptions: Sequence[Description]) -> None:
        self._latest = descriptions
        self._changed.set()

    def _run(
        self, loop: asyncio.AbstractEventLoop, on_read: Callable[[list[Description]], None]
    ) -> None:
        if found := self._read():
            loop.call_soon_threadsafe(on_read, found)
        has_failed = False
        while self._changed.wait():
            self._changed.clear()
            try:
                self._write()
            except OSError as error:
                if not has_failed:
                    log.warning("models' descriptions are not kept in %s: %s", self._path, error)
                has_failed = True
            time.sleep(_PAUSE)

    def _read(self) -> list[Description]:
        try:
            with self._path.open("rb") as file:
                return _FILE.validate_json(file.read(_MAX_FILE))
        except FileNotFoundError:
            pass
        except (OSError, ValidationError) as error:
            why = error.strerror if isinstance(error, OSError) else "it is damaged"
            log.warning("%s is ignored (%s); engines describe their models anew", self._path, why)
        return []

    def _write(self) -> None:
        new = self._path.with_name(self._path.name + ".new")
        new.unlink(missing_ok=True)
        with open(new, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(_FILE.dump_json(list(self._latest)))
            file.flush()
            os.fsync(file.fileno())
        new.replace(self._path)
