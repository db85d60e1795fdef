"""Loads NIXL, and makes agents whose UCX back end is set up for a daemon."""

import ctypes
import importlib.machinery
import importlib.metadata
import importlib.util
import os
import re
import secrets
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from kvd.errors import InvalidRequest, Unavailable
from kvd.peer.nixl.rdma import rdma_ports
from kvd.peer.nixl.sockets import for_each_socket

# The operator's own variables win over these.
_DEFAULTS = {
    # Shared-memory transports write straight into the reader's process, and destroying its agent
    # would not stop them.
    "UCX_TLS": "^sm",
    # As it loads, UCX would take SIGHUP from the daemon, to turn its debug log on.
    "UCX_DEBUG_SIGNO": "0",
    # The progress thread and the polling one share a lock, and spinning on it doubles a send's CPU.
    "UCX_USE_MT_MUTEX": "y",
    # One unreachable peer would block the whole agent for two minutes.
    "UCX_TCP_CONN_NB": "y",
    # A dropped link becomes an error in about four seconds.
    "UCX_TCP_USER_TIMEOUT": "3s",
    "UCX_TCP_KEEPIDLE": "2s",
    "UCX_TCP_KEEPINTVL": "1s",
    "UCX_TCP_KEEPCNT": "3",
    "UCX_KEEPALIVE_INTERVAL": "1s",
}
_DEVICES, _PORTS, _RAILS = "UCX_NET_DEVICES", "UCX_TCP_PORT_RANGE", "UCX_MAX_RMA_RAILS"
# The NICs that share a write. NIXL's own limit is the first, and each more costs a queue pair.
_LEAST_RAILS, _MOST_RAILS = 2, 8
_MIN_PORTS = 16  # an agent that replaces another needs ports while the old one drains
_IDLE_MICROSECONDS = 100_000  # the progress thread's sleep; with NIXL's own 0, it burns a core


@cache
def bindings() -> Any:
    """NIXL's C++ API. Its Python package is passed over, since that may import torch."""
    _load_host_libnl()
    problem = "it is not installed"
    for package in ("nixl_cu13", "nixl_cu12", "nixl_rocm"):
        try:
            home = importlib.util.find_spec(package)
            folders = list(home.submodule_search_locations or ()) if home else []
            spec = importlib.machinery.PathFinder.find_spec(f"{package}._bindings", folders)
            if spec and spec.loader:
                module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
                return module
        except ImportError as error:
            problem = str(error)
    raise ImportError(f"nixl cannot be loaded: {problem}; run `pip install nixl`")


def _load_host_libnl() -> None:
    """Load the host's libnl before the copy in NIXL's wheel, or the process crashes as it exits.

    UCX loads the host's RDMA drivers, and they the host's libnl. Loaded that late, it binds to the
    wheel's copy and replaces entries in its tables, which that copy's exit handler then trips over.
    """
    with suppress(OSError):  # a host without it has no such drivers
        ctypes.CDLL("libnl-route-3.so.200")


class Ucx:
    """Makes NIXL agents. It sets UCX's variables in the environment, so a process has only one."""

    def __init__(self, data_ports: str) -> None:
        if data_ports and len(port_range(data_ports)) < _MIN_PORTS:
            raise InvalidRequest(
                f"peer_data_ports is {data_ports!r}; give {_MIN_PORTS} ports or more, as 7480-7511"
            )
        self._own_devices = os.environ.get(_DEVICES)
        self.has_own_transports = os.environ.get("UCX_TLS", "^sm") != _DEFAULTS["UCX_TLS"]
        self._own_rails = os.environ.get(_RAILS)
        defaults = _DEFAULTS | {_DEVICES: "lo"} | ({_PORTS: data_ports} if data_ports else {})
        # Each write's first segment is copied once more, so it is as short as UCX allows.
        defaults["UCX_TCP_RX_SEG_SIZE"] = os.environ.get("UCX_TCP_TX_SEG_SIZE", "8K")
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
        # NIXL fails if it cannot look for its file in the home folder, as under ProtectHome.
        if not os.access(os.environ.get("HOME", "/"), os.X_OK):
            os.environ["HOME"] = "/"

    def rdma_devices(self, interface: str) -> list[str]:
        """The RDMA ports that an agent on this interface also uses."""
        ports = rdma_ports(self._own_devices) if interface != "lo" else ()
        return [port.name for port in ports if not port.problem]

    def has_efa(self) -> bool:
        return any(port.is_efa and not port.problem for port in rdma_ports(self._own_devices))

    def new_agent(self, interface: str, address: int, size: int, rdma: Sequence[str] = ()) -> Any:
        """An agent with this memory registered, which listens on one interface and on `rdma`."""
        nixl = bindings()
        os.environ[_DEVICES] = self._own_devices or ",".join([interface, *rdma])
        os.environ[_RAILS] = self._own_rails or str(min(max(len(rdma), _LEAST_RAILS), _MOST_RAILS))
        _check_ports(len(socket.if_nameindex()) if self._own_devices else 1)
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_NONE
        # A peer refuses a name that it has seen before.
        agent = nixl.nixlAgent(f"kvd-{secrets.token_hex(12)}", config)
        agent.createBackend("UCX", {})
        for_each_socket(_free_port_at_close)
        agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(address, size, 0, "")]))
        return agent


def check_nixl() -> str:
    """Make an agent on loopback, and name what it runs on. It changes the process's environment."""
    memory = ctypes.create_string_buffer(4096)
    try:
        Ucx("").new_agent("lo", ctypes.addressof(memory), len(memory))
    except Exception as error:
        raise Unavailable(f"no NIXL agent can be made, so pulls will fail: {error}") from None
    package = bindings().__name__.partition(".")[0]
    return f"{package} {importlib.metadata.version(package)} with UCX"


def port_range(text: str) -> range:
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    return range(first, last + 1) if first > 0 and last < 1 << 16 else range(0)


def _free_port_at_close(listener: socket.socket) -> None:
    """Have a data port's connections reset at their close, or they keep it for a minute."""
    listens = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    ports = port_range(os.environ.get(_PORTS, ""))
    if listens and listener.proto == socket.IPPROTO_TCP and listener.getsockname()[1] in ports:
        # The connections that it accepts inherit this.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _check_ports(needed: int) -> None:
    """Raise OSError if too few data ports are free: UCX would spin for ever."""
    ports = port_range(os.environ.get(_PORTS, ""))
    needed = min(needed, (len(ports) + 1) // 2)
    for port in ports:
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        needed -= 1
        if not needed:
            return
    if ports:
        raise OSError(f"the ports {ports[0]}-{ports[-1]} are in use; widen peer_data_ports")
