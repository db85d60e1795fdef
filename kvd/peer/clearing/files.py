"""Which clears the pool and the disk have had, in files that last as long as their blocks.

The pool's lies beside the socket, and each drive has its own. A file that is lost, or could not be
written, makes the node clear once more.
"""

import asyncio
import json
import logging
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from kvd.peer.clearing.stamps import Scope, Stamps, common, latest

log = logging.getLogger(__name__)

_FORMAT = TypeAdapter(list[tuple[Scope, int]])
_SECONDS = 5.0  # a drive may hang


class StampFiles:
    def __init__(self, socket: str, drives: Sequence[str]) -> None:
        self._pool = Path(f"{socket}.clears")
        self._drives = [Path(folder, "clears.json") for folder in drives]

    async def load(self, pool_is_empty: bool) -> tuple[Stamps, Stamps]:
        """The clears that any file knows of, and those that all of the node's blocks have had."""
        pool, *drives = await asyncio.gather(*map(_load, [self._pool, *self._drives]))
        # A drive without a file is new, or was away, and the disk knows what such a one missed.
        written = [stamps for stamps in drives if stamps]
        places = ([] if pool_is_empty else [pool]) + (written or drives)
        known = latest(pool, *drives)
        return known, common(known, *places)

    async def save(self, stamps: Stamps) -> None:
        await asyncio.gather(*(_save(path, stamps) for path in [self._pool, *self._drives]))


async def _load(path: Path) -> Stamps:
    with suppress(OSError, ValueError, asyncio.TimeoutError):
        return await asyncio.wait_for(asyncio.to_thread(_read, path), _SECONDS)
    return {}


def _read(path: Path) -> Stamps:
    # In a folder that others may write, anyone could claim that a clear was done.
    is_own = path.lstat().st_uid == os.geteuid()
    return dict(_FORMAT.validate_json(path.read_bytes())) if is_own else {}


async def _save(path: Path, stamps: Stamps) -> None:
    try:
        await asyncio.wait_for(asyncio.to_thread(_write, path, dict(stamps)), _SECONDS)
    except (OSError, asyncio.TimeoutError) as error:
        log.warning("%s cannot be written (%r), so a restart may clear again", path, error)


def _write(path: Path, stamps: Stamps) -> None:
    if not os.listdir(path.parent):  # a mount point without its drive
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".clears-") as folder:
        with open(new := Path(folder, "new"), "w") as file:
            os.fchmod(file.fileno(), 0o600)
            json.dump(list(stamps.items()), file)
            file.flush()
            os.fsync(file)
        new.replace(path)
