"""Moves blocks between a node's tiers."""

from kvd.v1 import kvd_pb2 as pb
from tests.daemons import wait_until
from tests.peer.nodes import Blocks

POOL = 2 << 20  # 32 of the blocks of `Blocks`


def flush(node):
    assert node.call("Flush", pb.FlushRequest(timeout=50)).unwritten_blocks == 0


def count(node, model, keys, **options):
    with node.client.pull(model, keys, **options).result(60) as lease:
        return lease.count


def put_on_disk(node, blocks):
    """A few at a time, so that the pool evicts none before it is written."""
    for start in range(0, len(blocks.keys), 8):
        node.put(blocks, slice(start, start + 8))
        flush(node)


def empty_pool(node):
    """Evict every block, with one that needs the whole pool."""
    filler = Blocks(1, kib=POOL >> 10)

    def fits():
        try:
            node.put(filler)
        except Exception as error:
            assert "RESOURCE_EXHAUSTED" in str(error)  # another node's pull may still pin a block
            return False
        return True

    flush(node)
    wait_until(fits, "room for the filler")
    node.client.remove(filler.model, filler.keys)
    wait_until(lambda: node.status().pool.free_bytes == POOL, "an empty pool")


def restart(node, **flags):
    node.flags |= flags
    node.restart()
    wait_until(lambda: not node.status().disk_loading, "the disk's index")
