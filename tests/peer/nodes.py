"""A daemon with a client, and blocks that are cheap to make and to check."""

import itertools
import os
from pathlib import Path

import numpy as np

import kvd
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb
from tests.daemons import Daemon, free_port, wait_until

_seeds = itertools.count()


class Blocks:
    """`count` blocks of a model of their own, in which every 32-bit word differs."""

    def __init__(self, count, kib=64):
        seed = next(_seeds)
        self.model = kvd.Model(
            f"blocks-{seed}", block_tokens=4, layers=2, kv_heads=2, head_dim=8 * kib, dtype="int32"
        )
        self.keys = self.model.keys(range(4 * count))
        self.size = count * kib << 10
        words = np.arange(self.size // 4, dtype=np.uint32) + np.uint32(seed * 2654435761 % 2**32)
        self.data = words.reshape(count, -1)

    def inline(self, part):
        return pb.Inline(model=wire.model_message(self.model), keys=self.keys[part])


class Node(Daemon):
    """Without `peer_listen`, it has a peer port on loopback."""

    def __init__(self, **flags):
        flags.setdefault("peer_listen", f"127.0.0.1:{free_port()}")
        self._client = None
        super().__init__(**flags)
        self.address = self.flags["peer_listen"]

    @property
    def client(self):
        self._client = self._client or kvd.connect(self.socket, timeout=60)
        return self._client

    def put(self, blocks, part=slice(None)):
        self.call(
            "Put", pb.PutRequest(blocks=blocks.inline(part), data=blocks.data[part].tobytes())
        )

    def offer(self, blocks, **lease):
        """Store the blocks, and return a ticket for them."""
        self.put(blocks)
        return self.client.lease(blocks.model, blocks.keys, **{"ttl": 600} | lease).ticket

    def pull(self, blocks, ticket=None, **options):
        return self.client.pull(blocks.model, blocks.keys, ticket, **options)

    def has(self, blocks, part=slice(None)):
        reply = self.call("Get", pb.GetRequest(blocks=blocks.inline(part)))
        return reply.data == blocks.data[part].tobytes()

    def fetches(self, blocks, ticket):
        """Whether a pull brings all the blocks, byte for byte."""
        with self.pull(blocks, ticket).result(60) as lease:
            return lease.count == len(blocks.keys) and self.has(blocks)

    @property
    def pulled(self):
        return self.metric("kvd_transfer_bytes_total", op="pull")

    def wait_for_pulls(self, count, on):
        wait_until(lambda: self.metric("kvd_pulls_waiting", on=on) == count, f"{count} pulls")

    def wait_empty(self):
        """Drop every block, and see all memory come back. No lease may be left."""

        def empty():
            self.clear()
            pool = self.status().pool
            return pool.free_bytes == pool.capacity_bytes

        wait_until(empty, "all memory to come back")

    @property
    def cpu_seconds(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def check_health(self):
        log = self.log
        assert self.process.poll() is None, log
        assert "Traceback" not in log, log[log.find("Traceback") - 300 :][:4000]
        assert "kvd1." not in log, "a ticket is in the log"

    def close(self):
        if self._client:
            self._client.close()
        super().close()


def started(stack, *flag_sets):
    """Nodes that start at the same time, and end with `stack`."""
    nodes = [stack.enter_context(Node(start=False, **flags)) for flags in flag_sets]
    for node in nodes:
        node.launch()
    for node in nodes:
        node.wait_ready()
    return nodes
