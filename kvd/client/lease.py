"""A timed promise that some blocks stay in the pool."""

from contextlib import suppress

from kvd.errors import Unavailable
from kvd.protocol.connection import Connection
from kvd.protocol.hits import Explanation
from kvd.v1 import kvd_pb2 as pb


class Lease:
    """A hold on blocks, which keeps them in the pool until it is released or runs out.

    `count` is as `lookup` gives. `ticket` lets its bearer read the blocks: keep it secret.
    After a pull, `crowded` says that the disk has more, for which other leases left no room.
    """

    def __init__(self, connection: Connection, reply: pb.LeaseReply) -> None:
        self._connection = connection
        self.count: int = reply.count
        self.ticket: str = reply.ticket
        self.crowded: bool = reply.crowded
        self._explanation = reply.explanation if reply.HasField("explanation") else None

    def renew(self) -> None:
        """Start the lease's time again. Raises `Miss` if it has ended."""
        self._connection.call("Renew", pb.RenewRequest(ticket=self.ticket))

    def release(self) -> None:
        """End the lease. Never fails: with no daemon to tell, it has ended or soon will."""
        with suppress(Unavailable):
            self._connection.call("Release", pb.ReleaseRequest(ticket=self.ticket))

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Lease(count={self.count})"


def explanation_of(lease: Lease) -> Explanation | None:
    """What the daemon has said of a pull without tickets. Older daemons say nothing."""
    told = lease._explanation  # noqa: SLF001
    return None if told is None else Explanation(told.tiers, told.lost, told.cause)
