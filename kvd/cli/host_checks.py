"""The checks of `kvd doctor`."""

import os
import re
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvd.cli.drive_checks import check_drives_in_use, check_folders
from kvd.cli.findings import FAIL, NOTE, OK, WARN, Finding, finding_from
from kvd.cli.peer_checks import check_directory, check_peer_port, check_transport
from kvd.copy.cuda.survey import describe_gpus
from kvd.daemon import pool_file, startup
from kvd.daemon.config.settings import Settings
from kvd.daemon.disk import check_disk, usual_index_bytes
from kvd.daemon.numa import Placement
from kvd.errors import Error
from kvd.protocol.address import checked_socket, default_socket, grpc_target, own_socket
from kvd.protocol.connection import Connection
from kvd.store import LEAST_INDEX_BYTES
from kvd.system import limits
from kvd.system.units import format_size, parse_size
from kvd.v1 import kvd_pb2 as pb

_TIMEOUT = 5.0
_GIVE_SETTINGS = "give kvd doctor the daemon's --config or flags"
_THP = "/sys/kernel/mm/transparent_hugepage"


class _Daemon(NamedTuple):
    pid: int  # 0 if it is in another PID namespace
    pool_size: int
    uid: int = 0
    staged_uids: frozenset[int] = frozenset()
    status: pb.StatusReply = pb.StatusReply()


def check_all(settings: Settings) -> Iterator[tuple[str, Finding]]:
    """Run each check. If a daemon is running, the settings are judged by its limits."""
    finding, running = _socket(settings)
    yield "socket", finding
    if running and "pool_size" not in settings.model_fields_set:
        settings = settings.model_copy(update={"pool_size": running.pool_size})
    checks: list[tuple[str, Callable[[], Finding]]] = [
        ("settings", lambda: _settings(settings)),
        ("memory", lambda: _memory(settings, running)),
        ("memlock", lambda: _memlock(settings.pool_size, running.pid if running else 0)),
        ("huge pages", lambda: _huge_pages(settings)),
        ("NIXL", lambda: check_transport(settings)),
        ("GPU", _gpu),
    ]
    peers = running.status.peers if running else pb.StatusReply.Peers()
    if settings.peer_listen:
        checks.append(("peer port", lambda: check_peer_port(settings, running is not None)))
    elif peers.address:
        untried = Finding(NOTE, f"the daemon's {peers.address} was not tried", _GIVE_SETTINGS)
        checks.append(("peer port", lambda: untried))
    if settings.directory:
        checks.append(("directory", lambda: check_directory(settings)))
    elif peers.directory == "up":
        checks.append(("directory", lambda: Finding(OK, "the daemon reaches it")))
    elif peers.directory == "down":
        down = Finding(FAIL, "the daemon cannot reach it", f"see its log, or {_GIVE_SETTINGS}")
        checks.append(("directory", lambda: down))
    for name, check in checks:
        try:
            yield name, check()
        except Error as error:
            yield name, finding_from(FAIL, error)
    for finding in _drives(settings, running):
        yield "disk", finding
    if running and (mismatch := _users(running)):
        yield "users", mismatch


def _drives(settings: Settings, running: _Daemon | None) -> Iterator[Finding]:
    drives = running.status.drives if running else ()
    if running:
        yield from check_drives_in_use(drives, running.status.disk_loading)
    others = [path for path in settings.disk_path if all(path != d.path for d in drives)]
    if settings.disk_size:
        yield from check_folders(others, settings.disk_size)


def _socket(settings: Settings) -> tuple[Finding, _Daemon | None]:
    try:
        chosen = settings.socket != own_socket()
        path = checked_socket(settings.socket if chosen else default_socket())
        with socket.socket(socket.AF_UNIX) as probe:
            probe.settimeout(_TIMEOUT)
            probe.connect(path)
            peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        with closing(Connection(path, _TIMEOUT)) as connection:
            status = connection.call("Status", pb.StatusRequest())
    except Error as error:
        return finding_from(FAIL, error), None
    except PermissionError:
        cure = "join the group that owns it (usermod -aG kvd $USER), and log in again"
        return Finding(FAIL, f"this user may not open {path}", cure), None
    except OSError:
        return _free_path(path), None
    pid, uid, _ = struct.unpack("iII", peer)
    staged = frozenset(worker.uid for worker in status.workers if worker.path == "staged")
    running = _Daemon(pid, status.pool.capacity_bytes, uid, staged, status)
    if not _is_healthy(path):
        return Finding(FAIL, f"the kvd at {path} is stuck", "see its log, and restart it"), running
    return Finding(OK, f"kvd {status.version} is serving {path}"), running


def _is_healthy(path: str) -> bool:
    with grpc.insecure_channel(grpc_target(path)) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        try:
            reply = check(health_pb2.HealthCheckRequest(), timeout=_TIMEOUT)
        except grpc.RpcError:
            return False
    return bool(reply.status == reply.SERVING)


def _free_path(path: str) -> Finding:
    if os.path.lexists(path) and not Path(path).is_socket():
        return Finding(FAIL, f"{path} is not a socket", "choose another --socket")
    folder = next(parent for parent in Path(path).parents if os.path.lexists(parent))
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK | os.X_OK):
        return Finding(
            FAIL,
            f"no daemon serves {path}, and this user cannot start one there",
            f"start the service, make {folder} a writable folder, or choose another --socket",
        )
    return Finding(NOTE, f"no daemon serves {path}", "start `kvd serve`, or the service")


def _settings(settings: Settings) -> Finding:
    startup.check_peers(settings)
    check_disk(settings)
    nodes = Placement(settings.numa).nodes
    found = f"a pool of {format_size(settings.pool_size)}, {settings.copy_threads} copy threads"
    return Finding(OK, found + (f", NUMA nodes {nodes}" if nodes else ""))


def _memory(settings: Settings, running: _Daemon | None) -> Finding:
    if running:
        return _memory_after_restart(settings, running)
    with pool_file.preview(settings) as file:
        placement = Placement(settings.numa)
        startup.check_room(settings.pool_size, file, placement, usual_index_bytes(settings))
    available = format_size(limits.memory().available)
    found = f"there is room for the pool; {available} are available"
    if file and file.survives and file.parts.capacity != settings.pool_size:
        return _resizing(f"{found}. A start", file.parts.capacity, settings.pool_size)
    return Finding(OK, found)


def _memory_after_restart(settings: Settings, running: _Daemon) -> Finding:
    old, new, path = running.pool_size, settings.pool_size, settings.pool_file
    found = f"the daemon has its pool of {format_size(old)}"
    if new == old:
        return Finding(OK, found)
    if path and os.path.exists(path) and not os.access(path, os.R_OK):
        found += f", and this user cannot read {path} to see if {format_size(new)} would fit"
        return Finding(WARN, found, "run kvd doctor as the daemon's user")
    with pool_file.preview(settings) as file:
        held = 0 if file else old + LEAST_INDEX_BYTES
        startup.check_room(new, file, Placement(settings.numa), 0, held, running.pid)
    if file and not file.survives:
        return Finding(WARN, f"{found}, and {path} has none to take over", "check pool_file")
    if not file:
        found += ". Under systemd, which keeps it, a restart"
    return _resizing(f"{found}. A restart" if file else found, old, new)


def _resizing(subject: str, old: int, new: int) -> Finding:
    if new > old:
        return Finding(OK, f"{subject} grows it to {format_size(new)}, and keeps every block")
    setting = f'"{format_size(old)}"' if parse_size(format_size(old), 0) == old else old
    return Finding(
        WARN,
        f"{subject} shrinks it to {format_size(new)}, and drops the blocks that do not fit",
        f"if that is not meant, set pool_size = {setting}",
    )


def _memlock(pool_size: int, pid: int) -> Finding:
    whose = "the daemon" if pid else "a daemon started from this shell"
    if shortfall := limits.memlock_shortfall(pool_size, pid):
        level = WARN if limits.has_pinning_device() else NOTE
        return finding_from(level, f"for {whose}, {shortfall}")
    return Finding(OK, f"{whose} may lock its pool")


def _huge_pages(settings: Settings) -> Finding:
    if settings.pool_file and os.path.isdir(folder := Path(settings.pool_file).parent):
        fd = os.open(folder, os.O_PATH)
        kind = limits.file_system(fd)
        os.close(fd)
        if kind == "hugetlbfs":
            return Finding(OK, "the pool file is on hugetlbfs")
        if kind != "tmpfs":
            return Finding(WARN, f"the pool file is on {kind}", "put it on tmpfs or hugetlbfs")
    private, shared = (_choice(f"{_THP}/{name}") for name in ("enabled", "shmem_enabled"))
    found = f"transparent huge pages are `{private}`, and `{shared}` for shared memory"
    cures = []
    if private == "never":
        cures.append(f"echo madvise > {_THP}/enabled")
    if shared in ("never", "deny"):
        cures.append(f"echo advise > {_THP}/shmem_enabled")
    if cures:
        return Finding(WARN, f"{found}, which can slow copies", "as root, " + "; ".join(cures))
    return Finding(OK, found)


def _choice(path: str) -> str:
    chosen = re.search(r"\[(\w+)\]", limits.read(path))
    return chosen[1] if chosen else "never"


def _users(running: _Daemon) -> Finding | None:
    """A finding, if a staged worker or this shell is another user than the daemon."""
    if others := sorted(running.staged_uids - {running.uid}):
        level, who = WARN, f"workers of user {', '.join(map(str, others))} are staged"
    elif os.geteuid() != running.uid:
        level, who = NOTE, f"this is user {os.geteuid()}"
    else:
        return None
    found = f"{who}, and the daemon is user {running.uid}: legacy CUDA IPC needs one user"
    return Finding(
        level, found, "for engines on NVIDIA GPUs, set cuda_vmm, or run both as one user"
    )


def _gpu() -> Finding:
    lines = describe_gpus()
    if not lines:
        cure = "only CUDA workers need one: install NVIDIA's driver, and let kvd open /dev/nvidia*"
        return Finding(NOTE, "no GPU is visible", cure)
    return Finding(OK, "\n".join(lines))
