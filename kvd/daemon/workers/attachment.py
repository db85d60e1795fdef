"""One worker's tensors, and the requests in flight on them."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from kvd.copy import drained
from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.observe.failures import reported
from kvd.daemon.unpacking import Unpacked
from kvd.daemon.workers.layer_puts import LayerPuts
from kvd.daemon.workers.memory import Memories, WorkerMemory
from kvd.daemon.workers.transfers import Endpoint, Transfers
from kvd.errors import InvalidRequest, Unavailable
from kvd.geometry import limits
from kvd.geometry.layout import Layout, Tensor, layout_of
from kvd.geometry.model import Space, dtype_name, space_of
from kvd.geometry.plan import forget_plans
from kvd.geometry.request import request_of
from kvd.protocol import wire
from kvd.store import Hold
from kvd.v1 import kvd_pb2 as pb

log = logging.getLogger(__name__)

MAX_IN_FLIGHT = 512  # past this, a stream is not read until some of its requests have ended
_PAGES_ON_LOOP = 1 << 16  # more take milliseconds to sort


class Attachment:
    """It lives from a connection on the fd socket until that closes."""

    def __init__(
        self, pid: int, uid: int, tenant: str, memories: Memories, transfers: Transfers
    ) -> None:
        self.tenant = tenant
        self.status = pb.StatusReply.Worker(pid=pid, uid=uid, tenant=tenant)
        self.fds: list[int] = []
        self.endpoint: Endpoint | None = None
        self.layer_puts: LayerPuts | None = None
        self.has_left: Callable[[], bool] = lambda: False  # the fd socket's server knows
        self._memories, self._transfers = memories, transfers
        self._memory: WorkerMemory | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._chain: list[Hold] = []
        self._described = self._closing = False

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run work that touches the worker's memory. `close` waits for it; no RPC can cancel it."""
        if self._closing:
            work.close()
            raise Unavailable("the attachment is closing; attach again")
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def describe(self, request: pb.AttachRequest) -> None:
        if self._described:
            raise InvalidRequest("this attachment id has been used; connect for a new one")
        self._described = True
        space = space_of(await wire.read_model(request.model, self.tenant), request.group or None)
        for listed in (request.memories, request.tensors, request.values):
            limits.at_most(len(listed), limits.MAX_TENSORS, "tensors")
        by_handle = any(listed.HasField("cuda") for listed in request.memories)
        if by_handle and self.tenant and self.status.uid != os.geteuid():
            # Unlike a descriptor, a handle does not prove that the memory is the sender's.
            raise InvalidRequest(
                "a tenant's worker of another user than the daemon's cannot attach by CUDA IPC "
                "handles; set cuda_vmm"
            )
        await drained(asyncio.get_running_loop().run_in_executor(None, self._open, request, space))
        if self.endpoint and isinstance(mover := self.endpoint.mover, CpuMover):
            self.layer_puts = LayerPuts(self._transfers, self.endpoint, mover)
        request.shard.DiscardUnknownFields()  # they could outgrow the operator's status
        self.status.MergeFrom(
            pb.StatusReply.Worker(
                model=space.model_name,
                group=space.group_name,
                shard=request.shard,
                layout=request.layout,
                path=self.endpoint.path if self.endpoint else "",
            )
        )
        log.info("worker %d attached %r (%s)", self.status.pid, space.model_name, self.status.path)

    async def answer(
        self, request: Unpacked[pb.TransferRequest], is_last: Callable[[], bool] = lambda: False
    ) -> pb.TransferReply:
        """`is_last` says whether this is still the request that further layers would follow."""
        try:
            await self._transfer(request, is_last)
        except Exception as error:
            return refusal(request.message, error)
        return pb.TransferReply(id=request.message.id)

    async def _transfer(
        self, unpacked: Unpacked[pb.TransferRequest], is_last: Callable[[], bool]
    ) -> None:
        message = unpacked.message
        to_pool = message.op == message.PUT
        if not self.endpoint:
            raise InvalidRequest("this attachment has no tensors; call Attach first")
        if not to_pool and message.op != message.GET:
            raise InvalidRequest(f"op is {message.op}; give PUT or GET")
        try:
            limits.at_most(len(message.layers), limits.MAX_LAYERS, "layers")
            pages, keys = unpacked.pages(), await unpacked.keys()
            tail = message.tail if message.HasField("tail") else None
            layout, layers = self.endpoint.layout, message.layers[:] or None
            check = partial(request_of, layout, len(keys), pages, layers, tail, to_pool)
            request = await asyncio.to_thread(check) if len(pages) > _PAGES_ON_LOOP else check()
            if len(keys):
                chain = self._chain if message.more or self._chain else None
                await self._transfers.run(
                    self.endpoint, keys, request, to_pool, chain, message.may_decline
                )
                if layers and to_pool and chain is None and self.layer_puts and is_last():
                    self.layer_puts.follow(keys, request)
        finally:
            if not message.more:
                await self._transfers.end_chain(self._chain, to_pool)

    async def close(self, patience: float = 0.0) -> None:
        """Give requests `patience` seconds, stop the rest, and only then let go of the memory."""
        self._closing = True
        if self._tasks and patience:
            await asyncio.wait(self._tasks, timeout=patience)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self.layer_puts:
            await self.layer_puts.close()
        await self._transfers.end_chain(self._chain, True)
        if self.endpoint:
            forget_plans(self.endpoint.layout)
            log.info("worker %d detached", self.status.pid)
        self.endpoint = self.layer_puts = None
        await asyncio.to_thread(self._let_go)

    def _open(self, request: pb.AttachRequest, space: Space) -> None:
        try:
            self._memory = memory = self._memories.open(request, self.fds, self.status)
            layout = _layout(request, space, memory)
            _ = layout.aliased  # or the first get would work it out on the event loop
            self.endpoint = Endpoint(
                layout, memory.mover, memory.path, memory.numa_node, self.has_left
            )
        finally:
            self._close_fds()
            if not self.endpoint:
                self._let_go()

    def _let_go(self) -> None:
        memory, self._memory = self._memory, None
        if memory:
            memory.close()
        self._close_fds()

    def _close_fds(self) -> None:
        while self.fds:
            os.close(self.fds.pop())


def refusal(message: pb.TransferRequest, error: Exception) -> pb.TransferReply:
    op = "put" if message.op == message.PUT else "get"
    return wire.transfer_reply(message.id, reported(op, error))


def _layout(request: pb.AttachRequest, space: Space, memory: WorkerMemory) -> Layout:
    if len(request.values) not in (0, len(request.tensors)):
        raise InvalidRequest(
            f"there are {len(request.tensors)} K and {len(request.values)} V tensors; give pairs"
        )
    halves = [request.tensors, request.values] if request.values else [request.tensors]
    tensors = [[_bounded(t, space, memory) for t in entry] for entry in zip(*halves, strict=True)]
    return layout_of(space, wire.shard_from(request.shard), request.layout, tensors)


def _bounded(message: pb.Tensor, space: Space, memory: WorkerMemory) -> Tensor:
    """A tensor that lies within its memory. So does every address that a plan makes of it."""
    if message.dtype != dtype_name(space.group.dtype):
        raise InvalidRequest(
            f"a tensor has dtype {message.dtype!r} and the model {dtype_name(space.group.dtype)!r};"
            " make them agree"
        )
    if message.memory >= len(memory.parts):
        raise InvalidRequest(f"a tensor is in memory {message.memory}; list it in `memories`")
    shape = tuple(message.shape)
    if not 0 < len(shape) == len(message.strides) <= 6 or not 0 < min(shape) <= max(shape) < 2**40:
        raise InvalidRequest(
            f"a tensor has shape {shape[:8]} and {len(message.strides)} strides; "
            "give 1 to 6 dimensions, none empty, and a stride for each"
        )
    part = memory.parts[message.memory]
    # The stride of a dimension of one is never used, and may be anything.
    strides = tuple(s if n > 1 else 0 for n, s in zip(shape, message.strides, strict=True))
    tensor = Tensor(part.address + message.offset, shape, strides)
    if (end := message.offset + tensor.extent(space.item_size)) > part.size:
        raise InvalidRequest(
            f"a tensor ends at byte {end} of a memory of {part.size}; fix its offset or strides"
        )
    return tensor
