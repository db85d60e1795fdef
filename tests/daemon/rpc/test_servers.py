"""A daemon's gRPC socket, with too many clients and with one that has stalled."""

import resource

from kvd.v1 import kvd_pb2 as pb
from kvd.v1.kvd_pb2_grpc import KvdStub
from tests.daemon.rpc.http2.rig import HEADERS, RawClient, call, message
from tests.daemons import Daemon, wait_until


def test_a_client_waits_for_a_descriptor_and_no_health_watcher_holds_up_the_stop():
    with Daemon() as daemon, RawClient(daemon.socket, window=0) as stalled:
        stalled.send(call(1, "", message(b""), {":path": "/grpc.health.v1.Health/Watch"}))
        stalled.next(HEADERS)

        limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        with daemon.channel() as channel:
            status = KvdStub(channel).Status.future(pb.StatusRequest(), wait_for_ready=True)
            wait_until(lambda: "cannot accept a client (" in daemon.log)
            resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)
            assert status.result(60).version

        assert daemon.stop() == 0
