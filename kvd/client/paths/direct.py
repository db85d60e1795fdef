"""The path on which the daemon copies to and from the worker's own tensors."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from kvd.client.attachment import Attachment, always
from kvd.client.shared import Segment, segment_of
from kvd.client.transfer import Transfer
from kvd.protocol.connection import Connection
from kvd.v1 import kvd_pb2 as pb

if TYPE_CHECKING:  # `kvd.connect` imports this module, and must not load torch
    import torch

    from kvd.client.tensors import Pages


@dataclass
class Choice:
    """The path that serves a cache now, and why."""

    name: str
    reason: str


class Path(Protocol):
    """A way between a worker's tensors and the pool."""

    choice: Choice

    def submit(self, transfer: Transfer) -> "Future[None]":
        """Never blocks."""

    def close(self) -> None:
        """Drain, then detach."""

    def abandon(self) -> bool:
        """Detach without waiting. True if no put can store what the pages hold from now on."""


def attach_shared(connection: Connection, pages: "Pages") -> Attachment:
    """Attach tensors that all come from `shared_empty`."""
    segments: dict[Segment, int] = {}

    def locate(tensor: "torch.Tensor") -> tuple[int, int]:
        segment = segment_of(tensor)
        if segment is None:
            raise TypeError("the tensor is not in shared memory")
        return segments.setdefault(segment, len(segments)), tensor.data_ptr() - segment.address

    request = pages.attach_request(locate)
    for segment in segments:
        segment.use_huge_pages()
    request.memories.extend(pb.Memory(memfd=index) for index in range(len(segments)))
    return Attachment(connection, always(request, [segment.fd for segment in segments]))


class SharedPath:
    def __init__(self, connection: Connection, pages: "Pages") -> None:
        self.choice = Choice("shared", "the tensors come from shared_empty")
        self._attachment = attach_shared(connection, pages)

    def submit(self, transfer: Transfer) -> "Future[None]":
        return self._attachment.submit(transfer)

    def close(self) -> None:
        self._attachment.close()

    def abandon(self) -> bool:
        return self._attachment.abandon()
