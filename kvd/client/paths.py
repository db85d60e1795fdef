"""Chooses how a worker's bytes reach the pool."""

from kvd.client.direct import Path, SharedPath
from kvd.client.shared import segment_of
from kvd.client.staged import StagedPath
from kvd.client.tensors import Pages
from kvd.connection import Connection


def open_path(connection: Connection, pages: Pages) -> Path:
    if all(segment_of(tensor) for tensor in pages.tensors):
        return SharedPath(connection, pages)
    return StagedPath(connection, pages)
