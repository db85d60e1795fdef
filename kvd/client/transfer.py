"""A put or a get, with its arguments checked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvd.v1 import kvd_pb2 as pb


class Transfer(NamedTuple):
    to_pool: bool
    keys: list[bytes]
    pages: np.ndarray
    layers: Sequence[int] | None
    tail: int | None
    may_decline: bool = False

    def message(self) -> pb.TransferRequest:
        return pb.TransferRequest(
            op=pb.TransferRequest.PUT if self.to_pool else pb.TransferRequest.GET,
            keys=self.keys,
            pages=self.pages.tolist(),
            layers=self.layers,
            tail=self.tail,
            may_decline=self.may_decline,
        )

    def repeats(self, other: "Transfer") -> bool:
        """Whether only the layers differ. Keys and pages must be the very same objects."""
        return (
            self.keys is other.keys
            and self.pages is other.pages
            and (self.to_pool, self.tail) == (other.to_pool, other.tail)
            and self.may_decline == other.may_decline
        )
