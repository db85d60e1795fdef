"""A strict router for each data-parallel rank of a `vllm serve`, which publishes over loopback."""

import json
import queue
import threading

import msgspec
import zmq

from kvd.bench.ports import free_port
from tests.connectors.vllm.routers.listener import Prompt, Router


class Subscriber:
    """Give the server its `flag`. Each rank connects to a port of its own, one after another."""

    def __init__(self, ranks, page):
        self._context, self._page = zmq.Context(), page
        self._routers, self._batches = [Router() for _ in range(ranks)], queue.SimpleQueue()
        while True:
            socket, port = self._context.socket(zmq.SUB), free_port()
            try:
                for rank in range(ranks):
                    socket.bind(f"tcp://127.0.0.1:{port + rank}")
                break
            except zmq.ZMQError:
                socket.close()
        config = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{port}"}
        self.flag = f"--kv-events-config={json.dumps(config | {'publisher': 'zmq'})}"
        socket.subscribe(b"")
        threading.Thread(target=self._receive, args=(socket,), daemon=True).start()

    def in_pool(self, tokens):
        """How many of a prompt's tokens each rank has announced in CPU."""
        while not self._batches.empty():
            _, events, rank = self._batches.get()
            for event in events:
                self._routers[rank].take(event)
        return [router.query(Prompt(tokens, []), self._page)[0] for router in self._routers]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.term()

    def _receive(self, socket):
        try:
            while True:
                self._batches.put(msgspec.msgpack.decode(socket.recv_multipart()[-1]))
        except zmq.ContextTerminated:
            pass
        finally:
            socket.close(linger=0)
