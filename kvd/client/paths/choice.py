"""Chooses how a worker's bytes reach the pool."""

import logging
import os

from kvd.client.paths.cuda import CudaPath, fall_back
from kvd.client.paths.device import device_of
from kvd.client.paths.direct import Path, SharedPath
from kvd.client.paths.staged import StagedPath
from kvd.client.shared import segment_of
from kvd.client.tensors import Pages
from kvd.errors import InvalidRequest
from kvd.protocol.connection import Connection

log = logging.getLogger("kvd")


def open_path(connection: Connection, pages: Pages, cuda_vmm: bool) -> Path:
    """Logs one line, which says why it is this path."""
    if not isinstance(cuda_vmm, bool):
        raise InvalidRequest(f"cuda_vmm is {cuda_vmm!r}; give True or False")
    device = device_of(pages.tensors[0])
    path: Path
    if staging_is_chosen():
        path = StagedPath(connection, pages, device, "KVD_STAGED is set")
    elif device and device.is_nvidia:
        try:
            path = CudaPath(connection, pages, device, cuda_vmm)
        except InvalidRequest as error:
            return fall_back(connection, pages, device, str(error))
    elif device:
        path = StagedPath(connection, pages, device, "the daemon can map only NVIDIA's GPUs")
    elif all(segment_of(tensor) for tensor in pages.tensors):
        path = SharedPath(connection, pages)
    else:
        path = StagedPath(connection, pages, device, "not all tensors come from shared_empty")
    log.info("the %s path serves: %s", path.choice.name, path.choice.reason)
    return path


def staging_is_chosen() -> bool:
    value = os.environ.get("KVD_STAGED", "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise InvalidRequest(f"KVD_STAGED is {value!r}; set it to 1 for the staged path, or to 0")
    return value.lower() in ("1", "true")
