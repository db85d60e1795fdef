"""What the host and this process's cgroups allow."""

import math
import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kvd.system.units import format_size

_CAP_IPC_LOCK = 14
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_ROOT = Path("/")


class Memory(NamedTuple):
    total: int  # the host's, or the tightest cgroup limit
    available: int
    limiter: str  # what `available` comes from
    cure: str


def read(path: "str | Path") -> str:
    """A kernel file's text. Sandboxes hide some, which then read as empty."""
    try:
        return Path(path).read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def figures(path: "str | Path") -> dict[str, int]:
    """The lines of a file such as meminfo or memory.stat, with kB turned into bytes."""
    lines = re.findall(r"([\w()]+):? +(\d+)( kB)?$", read(path), re.MULTILINE)
    return {name: int(value) * (1024 if unit else 1) for name, value, unit in lines}


def memory(root: Path = _ROOT, pid: int = 0) -> Memory:
    """The memory that this process or that may use, by the tightest of the host and its cgroups."""
    info = figures(root / "proc/meminfo")
    total = info.get("MemTotal") or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = [(info.get("MemAvailable", total), "the host", "free some memory")]
    for folder in _cgroups("memory", root, pid):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            if (text := read(folder / limit_file)).isdigit():
                limit, stat = int(text), figures(folder / "memory.stat")
                cache = sum(stat.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                used = int(read(folder / usage_file) or 0) - cache
                total = min(total, limit)
                room.append(
                    (
                        max(limit - used, 0),
                        f"the cgroup's memory limit of {format_size(limit)}",
                        f"raise {folder / limit_file} (MemoryMax= in the unit, or the "
                        "container's memory limit)",
                    )
                )
    return Memory(total, *min(room))


def cpus(root: Path = _ROOT) -> int:
    """How many threads can run at once, without being throttled."""
    count = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu", root):
        words = read(folder / "cpu.max").split()
        quota, period = words or (read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period"))
        if quota.isdigit():
            count = min(count, max(math.floor(int(quota) / int(period)), 1))
    return count


def memlock_shortfall(pool_size: int, pid: int | None = None) -> str | None:
    """What to tell the operator, if that process or this one may not lock the pool."""
    process = Path("/proc", str(pid or "self"))
    found = re.search(r"Max locked memory +\w+ +(\d+)", read(process / "limits"))
    if not found or (limit := int(found[1])) >= pool_size:
        return None
    held = re.search(r"CapEff:\s*(\w+)", read(process / "status"))
    # The capability counts only outside a user namespace.
    outside = read(process / "uid_map").split() in ([], ["0", "0", "4294967295"])
    if held and int(held[1], 16) >> _CAP_IPC_LOCK & 1 and outside:
        return None
    return (
        f"the memlock limit of {format_size(limit)} is below the pool's {format_size(pool_size)}, "
        "so the pool cannot be pinned for RDMA; set LimitMEMLOCK=infinity in the unit, "
        "run `ulimit -l unlimited`, or give the container IPC_LOCK"
    )


def has_pinning_device() -> bool:
    """Whether the host has a device that heeds the memlock limit. NVIDIA's driver does not."""
    return os.path.exists("/dev/infiniband")


def raise_limits() -> None:
    """Raise the soft limits on open files and locked memory to the hard ones."""
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        hard = resource.getrlimit(limit)[1]
        with suppress(OSError, ValueError):
            resource.setrlimit(limit, (hard, hard))


def boot_id() -> bytes:
    return read("/proc/sys/kernel/random/boot_id").encode()


def file_system(fd: int) -> str:
    """The type of the file system that holds a file, or "" if it has no mount, as a memfd."""
    found = re.search(r"mnt_id:\s*(\d+)", read(f"/proc/self/fdinfo/{fd}"))
    return next((m.kind for m in _mounts(_ROOT) if found and m.number == found[1]), "")


class _Mount(NamedTuple):
    number: str
    subtree: str
    point: str
    kind: str
    options: list[str]


def _mounts(root: Path) -> Iterator[_Mount]:
    for line in read(root / "proc/self/mountinfo").splitlines():
        left, right = (half.split(" ") for half in line.split(" - ", 1))
        subtree, point = (
            re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path) for path in left[3:5]
        )
        yield _Mount(left[0], subtree, point, right[0], right[-1].split(","))


def _cgroups(controller: str, root: Path, pid: int = 0) -> Iterator[Path]:
    """The folder of a process's cgroup and of each above it, in cgroup v1 and v2."""
    listed = read(root / f"proc/{pid or 'self'}/cgroup")
    lines = (line.split(":", 2) for line in listed.splitlines())
    paths = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}
    for mount in _mounts(root):
        if mount.kind == "cgroup2" or (mount.kind == "cgroup" and controller in mount.options):
            own = paths.get("" if mount.kind == "cgroup2" else controller)
            if own and own.is_relative_to(mount.subtree):
                below = own.relative_to(mount.subtree)
                for folder in (below, *below.parents):
                    yield root / mount.point.lstrip("/") / folder
