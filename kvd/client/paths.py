"""Chooses how a worker's bytes reach the pool."""

import logging
import os

from kvd.client.cuda import CudaPath
from kvd.client.device import device_of
from kvd.client.direct import Path, SharedPath
from kvd.client.shared import segment_of
from kvd.client.staged import StagedPath
from kvd.client.tensors import Pages
from kvd.connection import Connection
from kvd.errors import InvalidRequest

log = logging.getLogger("kvd")


def open_path(connection: Connection, pages: Pages) -> Path:
    chosen, device = _staging_is_chosen(), device_of(pages.tensors[0])
    if not chosen and device and device.is_nvidia:
        try:
            return CudaPath(connection, pages, device)
        except InvalidRequest as error:
            reason = str(error)
        # If the request itself is at fault, this raises the same again.
        path = StagedPath(connection, pages, device, fallback=reason)
        log.warning("CUDA IPC failed, so the slower staged path serves: %s", reason)
        return path
    if not chosen and not device and all(segment_of(tensor) for tensor in pages.tensors):
        return SharedPath(connection, pages)
    return StagedPath(connection, pages, device)


def _staging_is_chosen() -> bool:
    value = os.environ.get("KVD_STAGED", "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise InvalidRequest(f"KVD_STAGED is {value!r}; set it to 1 for the staged path, or to 0")
    return value.lower() in ("1", "true")
