"""A gRPC server for each socket. Which one a call comes to decides its tenant."""

import asyncio
from collections.abc import Mapping

from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from kvd.daemon.node import Node
from kvd.daemon.observe.health import SERVICE, Health
from kvd.daemon.rpc.http2.server import Server
from kvd.daemon.rpc.service import Service
from kvd.daemon.rpc.sockets import SocketPath
from kvd.daemon.workers.fd_socket import FdServer


class Servers:
    """The servers of `paths`, which has each tenant's socket after the operator's."""

    def __init__(
        self, paths: Mapping[str, SocketPath], node: Node, fd_server: FdServer, health: Health
    ) -> None:
        self._servers = {path: Server() for path in paths.values()}
        for tenant, path in paths.items():
            server = self._servers[path]
            Service(node, fd_server, tenant).add_to(server)
            health_pb2_grpc.add_HealthServicer_to_server(health.servicer, server)
            services = [SERVICE, HEALTH_SERVICE, reflection.SERVICE_NAME]
            reflector = reflection.aio.ReflectionServicer(services)
            reflection_pb2_grpc.add_ServerReflectionServicer_to_server(reflector, server)

    def publish(self) -> None:
        """The operator's socket comes last, so that it shows that all are there."""
        for path, server in reversed(self._servers.items()):
            path.publish(server)

    def withdraw(self) -> None:
        for path in self._servers:
            path.withdraw()

    async def stop(self, patience: float) -> None:
        await asyncio.gather(*(server.stop(patience) for server in self._servers.values()))
