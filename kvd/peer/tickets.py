"""A ticket names a lease and its node: `kvd1.<lease id>[.<tenant>]@<address>`.

No message may quote one. Only the exact text finds a lease, so its tenant cannot be changed.
"""

import re
import secrets
from typing import NamedTuple

from kvd.errors import PullFailed
from kvd.geometry.model import OPERATOR, tenant_of
from kvd.peer.addresses import Address, parse_address
from kvd.store import Lease, Leases

_FORMAT = re.compile(r"kvd1\.([0-9a-f]{32})(?:\.([\w.-]{1,63}))?(?:@(.{1,60}))?")


class Ticket(NamedTuple):
    """What a ticket's text says."""

    lease_id: bytes
    address: Address | None  # None if the node has no peer port
    tenant: str = OPERATOR


def parse_ticket(text: str) -> Ticket:
    if match := _FORMAT.fullmatch(text):
        try:
            address = parse_address(match[3]) if match[3] else None
            return Ticket(bytes.fromhex(match[1]), address, match[2] or OPERATOR)
        except ValueError:
            pass
    elif (match := re.match(r"kvd([0-9]{1,4})\.", text)) and int(match[1]) > 1:
        raise PullFailed(f"the ticket has version {match[1]}, and this kvd reads 1; upgrade it")
    raise PullFailed("the ticket is garbled; pass a lease's `ticket` as it is, or recompute")


def lease_ended() -> PullFailed:
    """The error for a ticket that names no live lease."""
    return PullFailed(
        "the ticket's lease has ended or never was: it expired or was released, or its daemon "
        "restarted; recompute the blocks, and renew leases or give them a longer ttl"
    )


class Issuer:
    """Makes this node's tickets, and finds the leases behind them."""

    def __init__(self, leases: Leases, address: Address | None) -> None:
        self._leases = leases
        self._suffix = f"@{address}" if address else ""

    def ticket(self, lease: Lease) -> str:
        tenant = tenant_of(lease.model)
        return f"kvd1.{lease.id.hex()}{tenant and '.'}{tenant}{self._suffix}"

    def lease(self, text: str) -> Lease | None:
        """The live lease that has exactly this ticket."""
        match = _FORMAT.fullmatch(text)
        lease = self._leases.live.get(bytes.fromhex(match[1])) if match else None
        if lease and secrets.compare_digest(self.ticket(lease).encode(), text.encode()):
            return lease
        return None

    async def release(self, text: str) -> None:
        if lease := self.lease(text):
            await self._leases.release_in_turns(lease.id)
