"""Puts the pool on NUMA nodes, and the copy threads beside it."""

import ctypes
import itertools
import logging
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvd.errors import InvalidRequest
from kvd.store import Pool
from kvd.system import limits

log = logging.getLogger(__name__)

# libc has no wrappers for these, and libnuma is often not installed.
_CALLS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238},
    "aarch64": {"mbind": 235, "set_mempolicy": 237},
}
_DEFAULT, _PREFERRED, _BIND, _INTERLEAVE = range(4)
_MOVE_PAGES = 2
_MAX_NODES = 1024
_NODES = Path("/sys/devices/system/node")
_NVIDIA = Path("/dev/nvidiactl")


def parse_list(text: str) -> set[int]:
    """The kernel's way to list nodes and CPUs: 0,2-3."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}


class Placement:
    """Where the pool's memory goes. `setting` is auto, split, interleave, off, or nodes."""

    def __init__(self, setting: str, folder: Path = _NODES) -> None:
        self._folder = folder
        self._turns = itertools.count()
        present = parse_list(limits.read(folder / "has_memory")) or {0}
        allowed = re.search(r"Mems_allowed_list:(.*)", limits.read("/proc/self/status"))
        if allowed and folder == _NODES:
            present &= parse_list(allowed[1])
        self._split = setting == "split" or (setting == "auto" and _NVIDIA.exists())
        self.bound = setting not in ("auto", "split", "interleave", "off")
        self.nodes: list[int] = []
        if self.bound:
            self.nodes = sorted(parse_list(setting))
            if not self.nodes or not present.issuperset(self.nodes):
                raise InvalidRequest(
                    f"numa is {setting!r}, and this process may use the nodes {sorted(present)}; "
                    "choose among them, or set it to auto"
                )
        elif setting != "off":
            # Nodes without CPUs are a GPU's or a CXL device's memory.
            local = [node for node in sorted(present) if self._cpus(node)]
            self.nodes = local if len(local) > 1 else []

    def available(self) -> int:
        """Bytes that the nodes have free, or can take from the page cache."""
        names = ("MemFree", "Active(file)", "Inactive(file)")
        infos = [limits.figures(self._folder / f"node{node}/meminfo") for node in self.nodes]
        return sum(info.get(name, 0) for info in infos for name in names)

    def zone_nodes(self) -> list[int]:
        """The nodes that each get one part of the pool, if it is to be split and can be."""
        if not self._split or not self.nodes:
            return []
        if not self._apply(_PREFERRED, self.nodes[:1]):
            self.nodes = []
            return []
        _call("set_mempolicy", _DEFAULT, 0, 0)
        log.info("the pool is split between NUMA nodes %s", self.nodes)
        return self.nodes

    @contextmanager
    def allocating(self, pool: Pool, zone: int) -> Iterator[None]:
        """Fault a zone in within this. hugetlbfs heeds the thread's policy, not the range's."""
        if pool.nodes:
            # A node that runs short takes from the others, where a binding would kill the daemon.
            placed = self._apply(_PREFERRED, [pool.nodes[zone]])
        else:
            mode = _BIND if self.bound else _INTERLEAVE
            placed = bool(self.nodes) and self._apply(mode, self.nodes, pool.mapping)
        if not placed:
            yield
            return
        try:
            yield
        finally:
            _call("set_mempolicy", _DEFAULT, 0, 0)

    def gather(self, pool: Pool, zone: int) -> None:
        """Move a zone's mapped pages to its node: a resize shifts the zones under the pages."""
        if not pool.nodes:
            return
        start, mask = zone * pool.zone_size, _mask([pool.nodes[zone]])
        span = pool.address + start, min(pool.zone_size, pool.capacity - start)
        try:
            _call("mbind", *span, _PREFERRED, ctypes.addressof(mask), _MAX_NODES + 1, _MOVE_PAGES)
        except OSError as error:
            log.warning("a part of the pool stays off NUMA node %d (%s)", pool.nodes[zone], error)

    def pin_thread(self) -> None:
        """Keep the calling copy thread on the pool's nodes: each thread on the next in turn."""
        allowed = os.sched_getaffinity(0)
        choices = [cpus for node in self.nodes if (cpus := self._cpus(node) & allowed)]
        if choices:
            with suppress(OSError):
                os.sched_setaffinity(0, choices[next(self._turns) % len(choices)])

    def _cpus(self, node: int) -> set[int]:
        return parse_list(limits.read(self._folder / f"node{node}/cpulist"))

    def _apply(self, mode: int, nodes: list[int], mapping: tuple[int, int] | None = None) -> bool:
        """Give this thread a policy, and a mapping too."""
        mask = _mask(nodes)
        policy = (mode, ctypes.addressof(mask), _MAX_NODES + 1)
        try:
            if mapping:
                _call("mbind", *mapping, *policy, 0)
            _call("set_mempolicy", *policy)
        except OSError as error:
            problem = (
                f"the pool cannot be placed on NUMA nodes {self.nodes} ({error}); allow the "
                'calls mbind and set_mempolicy (in a container: SYS_NICE), or set numa = "off"'
            )
            if self.bound:
                raise InvalidRequest(problem) from None
            log.warning("%s", problem)
            return False
        if mapping:
            log.info("the pool is %s NUMA nodes %s", "on" if self.bound else "spread over", nodes)
        return True


def _mask(nodes: list[int]) -> "ctypes.Array[ctypes.c_char]":
    bits = sum(1 << node for node in nodes)
    return ctypes.create_string_buffer(bits.to_bytes(_MAX_NODES // 8, "little"))


def _call(name: str, *arguments: int) -> None:
    if platform.machine() not in _CALLS:
        raise OSError(f"{name} is not known on {platform.machine()}")
    words = map(ctypes.c_long, (_CALLS[platform.machine()][name], *arguments))
    if ctypes.CDLL(None, use_errno=True).syscall(*words):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
