"""Starts the daemon, and stops it on a signal."""

import asyncio
import gc
import logging
import signal

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import start_http_server

from kvd import wire
from kvd.daemon import metrics
from kvd.daemon.node import Node
from kvd.daemon.service import Service
from kvd.daemon.settings import Settings
from kvd.daemon.side import SideServer
from kvd.daemon.sockets import SocketPath
from kvd.daemon.warmup import warm_up
from kvd.store.index import Store
from kvd.store.pool import Pool
from kvd.v1 import kvd_pb2_grpc

log = logging.getLogger(__name__)

_SERVICE = "kvd.v1.Kvd"
_DRAIN_SECONDS = 10.0


async def serve(settings: Settings) -> None:
    # gRPC logs a traceback whenever a worker hangs up on a call that is just ending.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: "ExecuteBatchError" not in record.getMessage()
    )
    path = SocketPath(settings.socket)
    pool = Pool(settings.pool_size)
    pool.fault_in()
    await warm_up()
    node = Node(settings, Store(pool))
    metrics.watch(node.store)
    if settings.metrics_listen != "off":
        host, _, port = settings.metrics_listen.rpartition(":")
        start_http_server(int(port), host)
    await node.cluster.start()
    side = SideServer(path.side_listener(), node.new_attachment)

    server = grpc.aio.server(options=wire.CHANNEL_OPTIONS)
    kvd_pb2_grpc.add_KvdServicer_to_server(Service(node, side), server)
    checks = health.aio.HealthServicer()
    await checks.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection(
        [_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # The compiler leaves half a million objects, and a collection that visits them is a long pause.
    gc.collect()
    gc.freeze()
    await path.publish(server)
    log.info("serving %s with a pool of %d bytes", path.path, pool.capacity)
    await stop.wait()

    path.withdraw()
    await checks.enter_graceful_shutdown()
    await side.stop(_DRAIN_SECONDS)
    await node.cluster.stop()
    await server.stop(None)
