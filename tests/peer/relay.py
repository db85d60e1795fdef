"""Stands between two real daemons, and lets a test damage what they say to each other."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc

from kvd.v1 import peer_pb2_grpc


class Relay(peer_pb2_grpc.PeerServicer):
    """`edits` maps a kind of message to a function that changes it in place."""

    def __init__(self, target):
        self.edits = {}
        self._channel = grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])
        self.source = peer_pb2_grpc.PeerStub(self._channel)
        self._server = grpc.server(ThreadPoolExecutor(8))
        peer_pb2_grpc.add_PeerServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def Read(self, requests, context):
        call = self.source.Read(self._edited(requests))
        context.add_callback(call.cancel)
        return self._edited(call)

    def _edited(self, messages):
        with suppress(grpc.RpcError):
            for message in messages:
                kind = message.WhichOneof("kind")
                if kind in self.edits:
                    self.edits[kind](message)
                yield message

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None)
        self._channel.close()
