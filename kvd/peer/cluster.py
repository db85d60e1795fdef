"""What the local service asks of tickets and other nodes."""

from collections.abc import Callable, Sequence

from kvd import wire
from kvd.errors import PullFailed
from kvd.geometry.shard import wants_of
from kvd.peer.settings import PeerSettings
from kvd.store.index import Store
from kvd.store.keys import pack_keys
from kvd.store.leases import Lease, Leases
from kvd.store.writes import Writers
from kvd.v1 import kvd_pb2 as pb


class Cluster:
    def __init__(
        self,
        settings: PeerSettings,
        store: Store,
        writers: Writers,
        leases: Leases,
        transferred: Callable[[str, str, int, float], None],
    ) -> None:
        self._leases = leases

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    def ticket(self, lease: Lease) -> str:
        return lease.id.hex()

    def renew(self, ticket: str) -> bool:
        """False if the lease has ended."""
        return self._leases.renew(bytes.fromhex(ticket))

    async def release(self, ticket: str) -> None:
        self._leases.release(bytes.fromhex(ticket))

    async def pull(self, blocks: pb.Blocks, tickets: Sequence[str]) -> Lease:
        if any(bytes.fromhex(ticket) not in self._leases.live for ticket in tickets):
            raise PullFailed("the ticket's lease has ended; recompute the blocks")
        model = wire.model_from(blocks.model)
        wants = wants_of(model, wire.shards_from(blocks))
        return self._leases.grant(model, wants, pack_keys(blocks.keys))
