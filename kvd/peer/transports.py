"""The ways in which blocks can travel, and which of them a pull takes."""

import asyncio
import logging
import os
from collections.abc import Sequence

from kvd.fetch.source import Copy
from kvd.geometry.plan import runs_between
from kvd.peer.access import Access
from kvd.peer.addresses import Host
from kvd.peer.direct.process import can_read, own_process
from kvd.peer.direct.receiver import Receiver
from kvd.peer.direct.sender import Sender
from kvd.peer.nixl import libfabric
from kvd.peer.nixl.agents import Agents
from kvd.peer.nixl.gather import SHORT_RUN
from kvd.peer.nixl.ucx import Ucx, port_range
from kvd.peer.settings import PeerSettings
from kvd.store import Pool
from kvd.v1 import peer_pb2 as pb

log = logging.getLogger(__name__)


class Transports:
    """A source's offer says what it can do, and the reader chooses. Every release has UCX."""

    def __init__(self, settings: PeerSettings, access: Access, pool: Pool) -> None:
        self._choice = choice = settings.peer_transport
        ucx = Ucx(settings.peer_data_ports)
        # Whoever names UCX's transports wants the network.
        self._shares_memory = choice == "auto" and not ucx.has_own_transports
        self._has_libfabric = choice == "LIBFABRIC"
        if choice == "auto" and ucx.has_efa():
            if problem := libfabric.missing():
                log.warning("EFA goes through UCX, which may fail or be slow: %s", problem)
            self._has_libfabric = not problem
        self.agents = Agents(ucx, pool)
        self.sender = Sender()
        self.receiver = Receiver(access, port_range(os.environ.get("UCX_TCP_PORT_RANGE", "")))

    def prefers_libfabric(self, is_loopback: bool) -> bool:
        return self._has_libfabric and (self._choice != "auto" or not is_loopback)

    def describe_in(self, offer: pb.Offer, reader: Host) -> None:
        """Tell a reader what this source can do."""
        offer.libfabric = self.prefers_libfabric(reader.is_loopback)
        offer.direct = self._choice == "auto"
        if self._shares_memory:
            offer.process.CopyFrom(own_process())

    def readable_pid(self, offer: pb.Offer, source: Host) -> int:
        """The source's process, if this one can copy from its memory, and else 0."""
        is_near = self._shares_memory and offer.direct and can_read(offer.process, source)
        return offer.process.pid if is_near else 0

    async def prefers_direct(self, source: Host, copies: Sequence[Copy]) -> bool:
        """Whether these are short runs over TCP, for each of which UCX would pay a system call."""
        if self._choice != "auto" or self.agents.has_rdma(source):
            return False
        piece, frame, *_ = largest = max(copies, key=lambda copy: copy.size)
        if frame.size <= SHORT_RUN:
            return True
        runs = await asyncio.to_thread(runs_between, piece.frame, frame, piece.length)
        return largest.size <= SHORT_RUN * len(runs) * len(largest.positions)
