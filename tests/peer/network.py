"""Daemons in network namespaces, on one bridge, with links that can be slowed and cut."""

import secrets
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import kvd
from tests.daemons import wait_until
from tests.peer.nodes import Blocks, started

DATA_PORTS = range(7480, 7496)


def run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


class Network:
    """`source`, `reader` and `other`. The reader has no peer port, and gives up after `timeout`."""

    def __init__(self, stack, timeout, **pair):
        self._stack = stack
        self._hub = self._namespace()
        run(f"ip -n {self._hub} link add bridge up type bridge")
        flags = [self._host(number) for number in (1, 2, 3)]
        flags[0] |= pair
        flags[1] |= pair | {"peer_listen": None, "peer_timeout": timeout}
        self.source, self.reader, self.other = self.nodes = started(stack, *flags)
        self._slowed = False

    def inside(self, node, command):
        return run(" ".join([*node.prefix, command]))

    def slow_down(self):
        """The source sends 5 MB/s."""
        self.inside(
            self.source, "tc qdisc add dev eth0 root tbf rate 40mbit burst 128k latency 50ms"
        )
        self._slowed = True

    def speed_up(self):
        if self._slowed:
            self.inside(self.source, "tc qdisc del dev eth0 root")
            self._slowed = False

    def set_link(self, state):
        """The source's port on the bridge. Packets vanish, and neither end is told."""
        run(f"ip -n {self._hub} link set port1 {'master bridge' if state == 'up' else 'nomaster'}")

    def start_pull(self, blocks=None, client=None, **lease):
        """(blocks, ticket, future) of a slow pull, once its bytes have begun to arrive."""
        blocks = blocks or Blocks(96, kib=256)
        ticket = self.source.offer(blocks, **lease)
        self.slow_down()
        before = self._received()
        pull = (client or self.reader.client).pull(blocks.model, blocks.keys, ticket)
        wait_until(lambda: pull.done() or self._received() > before + (256 << 10), "some bytes")
        assert not pull.done(), pull.exception()
        return blocks, ticket, pull

    def works(self, source, reader):
        blocks = Blocks(8)
        ticket = source.offer(blocks)
        right = reader.fetches(blocks, ticket)
        source.client.release(ticket)
        return right

    def recover(self):
        """After any fault, pulls work again, and all memory comes back."""
        self.speed_up()
        assert self.works(self.source, self.reader)
        for node in self.nodes:
            node.wait_empty()
            node.check_health()

    def _received(self):
        table = Path(f"/proc/{self.reader.process.pid}/net/dev").read_text()
        return int(table.partition("eth0:")[2].split()[0])

    def _namespace(self):
        name = f"kvd-{secrets.token_hex(4)}"
        run(f"ip netns add {name}")
        self._stack.callback(run, f"ip netns del {name}")
        return name

    def _host(self, number):
        name, hub = self._namespace(), self._hub
        run(f"ip -n {hub} link add port{number} type veth peer name eth0 netns {name}")
        run(f"ip -n {hub} link set port{number} master bridge up")
        run(f"ip -n {name} address add 10.77.0.{number}/24 dev eth0")
        for device in ("lo", "eth0"):
            run(f"ip -n {name} link set {device} up")
        return {
            "prefix": ["ip", "netns", "exec", name],
            "pool_size": "32MiB",
            "metrics_listen": "off",
            "peer_listen": f"10.77.0.{number}:7477",
            "peer_allow": "10.77.0.0/24",
            "peer_trusted_network": "true",
            "peer_data_ports": f"{DATA_PORTS[0]}-{DATA_PORTS[-1]}",
        }


@contextmanager
def network(timeout=None, **pair):
    """`pair` has more flags for the source and the reader."""
    with ExitStack() as stack:
        try:
            made = Network(stack, timeout, **pair)
            made.slow_down()
            made.speed_up()
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", error)
            pytest.skip(f"network namespaces need root and iproute2: {cause}")
        yield made


def seconds_to_fail(pull):
    started_at = time.monotonic()
    with pytest.raises(kvd.PullFailed):
        pull.result(60)
    return time.monotonic() - started_at
