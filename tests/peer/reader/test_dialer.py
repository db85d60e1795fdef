import asyncio

import pytest

import kvd
from kvd.peer.access import Access
from kvd.peer.addresses import parse_address
from kvd.peer.reader.dialer import Dialer
from kvd.peer.settings import PeerSettings
from tests.daemons import free_port


def test_a_pull_during_the_drain_fails_cleanly():
    """It must not reach a channel that the stop has closed."""
    address, stubs = parse_address(f"127.0.0.1:{free_port()}"), []

    async def job(stub):
        stubs.append(stub)

    async def scenario():
        dialer = Dialer(Access(PeerSettings()))
        await dialer.call(address, job)
        await dialer.stop()
        with pytest.raises(kvd.PullFailed, match="stopping"):
            await dialer.call(address, job)

    asyncio.run(scenario())
    assert len(stubs) == 1
