"""Starts the daemon, and drains it on a signal."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable

from prometheus_client import REGISTRY

from kvd.daemon import pool_file, startup
from kvd.daemon.config.settings import Settings
from kvd.daemon.config.tenants import shares_of
from kvd.daemon.disk import check_disk, report_index, start_disk, stop_disk, usual_index_bytes
from kvd.daemon.node import Node
from kvd.daemon.numa import Placement
from kvd.daemon.observe import exporter
from kvd.daemon.observe.collector import NodeCollector
from kvd.daemon.observe.health import Health, exit_in
from kvd.daemon.reload import reload_on
from kvd.daemon.rpc.servers import Servers
from kvd.daemon.rpc.sockets import claim_sockets
from kvd.daemon.rpc.status import VERSION
from kvd.daemon.tenant_usage import report_tenants
from kvd.daemon.warmup import warm_up
from kvd.daemon.workers.fd_socket import FdServer
from kvd.geometry.model import OPERATOR
from kvd.system import limits, native, systemd
from kvd.system.threads import named_pool
from kvd.system.units import format_size

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 10.0
_REPLY_SECONDS = 1.0
_STOP_SECONDS = 25.0
# While another thread runs Python, the event loop waits this long for the GIL, many times a call.
_GIL_SECONDS = 0.0002


async def serve(settings: Settings, load: Callable[[], Settings], hangup: asyncio.Event) -> None:
    """Serve until told to stop. SIGHUP sets `hangup`, and then `load` gives the settings anew."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    asyncio.get_running_loop().set_default_executor(named_pool("executor"))
    limits.raise_limits()
    paths = claim_sockets(settings)
    health = Health(settings.stall_timeout)
    with systemd.starting():
        node = await _prepare(settings, health)
        if node.disk:
            await start_disk(node.disk)
        node.hits.keep_descriptions(settings.socket, settings.disk_path)
        await node.cluster.start()
    listeners = {tenant: path.fd_listener() for tenant, path in paths.items()}
    fd_server = FdServer(listeners, node.new_attachment)
    REGISTRY.register(NodeCollector(node, fd_server, health))
    servers = Servers(paths, node, fd_server, health)

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    native.end_warm_up()
    # Imports and a compiler leave many objects, and a collection that visits them is a long pause.
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_GIL_SECONDS)
    await health.start(node.memories.stuck_for)
    servers.publish()
    size = format_size(settings.pool_size)
    systemd.send("READY=1", f"STATUS=serving a pool of {size}")
    log.info("kvd %s is serving %s with a pool of %s", VERSION, paths[OPERATOR].path, size)
    report_tenants(settings, node)
    reloading = asyncio.create_task(reload_on(hangup, load, settings, node))
    await stop.wait()
    reloading.cancel()

    exit_in(_STOP_SECONDS)
    systemd.send("STOPPING=1", "STATUS=draining")
    log.info("draining")
    await health.stop()
    servers.withdraw()
    await fd_server.stop(_DRAIN_SECONDS)
    await node.cluster.stop()
    node.watching.close()
    await servers.stop(_REPLY_SECONDS)
    if node.disk:
        await stop_disk(node.disk)
    log.info("stopped")


async def _prepare(settings: Settings, health: Health) -> Node:
    """The checks come first, so that a start that is refused leaves a surviving pool as it was."""
    startup.check_peers(settings)
    check_disk(settings)
    placement = Placement(settings.numa)
    file = pool_file.claim(settings)
    exporter.start(settings.metrics_listen, health.problem)
    startup.check_room(settings.pool_size, file, placement, usual_index_bytes(settings))
    systemd.progress("loading compiled code")
    await warm_up()
    # Again, since a compiler may have taken memory.
    startup.check_room(settings.pool_size, file, placement, usual_index_bytes(settings))
    startup.report_limits(settings.pool_size, file)
    shares = shares_of(settings.tenants, settings.pool_size)
    store = startup.open_store(settings.pool_size, file, placement, shares)
    report_index(settings)
    systemd.progress("starting the copy threads")
    return Node(settings, store, placement)
