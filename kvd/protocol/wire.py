"""Models, shards and errors, to and from the protocol's messages."""

import asyncio
import struct
from collections.abc import Sequence
from functools import lru_cache

import grpc

from kvd import errors
from kvd.geometry import limits
from kvd.geometry.model import DEFAULT_GROUP, OPERATOR, Group, Model, dtype_name, model_under
from kvd.geometry.shard import Shard
from kvd.v1 import kvd_pb2 as pb

FD_SOCKET_MAGIC = b"kvd"
FD_SOCKET_VERSION = 1
# The first byte of each later packet: descriptors, a request's part, its last part, or a reply.
FD_SOCKET_FDS, FD_SOCKET_PART, FD_SOCKET_REQUEST, FD_SOCKET_REPLY = b"F", b"P", b"T", b"R"
# Or the last request again, which was one packet: with this id, and the layers that follow.
FD_SOCKET_LAYERS, LAYERS_HEAD = b"L", struct.Struct("<cQ")
FD_SOCKET_PACKET_BYTES = 32 << 10
FD_SOCKET_PART_BYTES = FD_SOCKET_PACKET_BYTES - 1
ATTACHMENT_ID_BYTES = 16
FDS_PER_MESSAGE = 250  # the kernel takes 253

# gRPC's default of 4 MiB is less than one block of a 70B model.
MAX_MESSAGE_BYTES = 256 << 20
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]

STATUS_CODES: dict[type[errors.Error], grpc.StatusCode] = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Miss: grpc.StatusCode.NOT_FOUND,
    errors.PoolFull: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.PullFailed: grpc.StatusCode.ABORTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
# A trailer that tells the daemon's own UNAVAILABLE from gRPC's, which means that none answered.
OWN_ERROR = ("kvd-error", "1")

_QUICK_REGIONS, _QUICK_LAYERS = 128, 2048


@lru_cache(256)
def model_message(model: Model) -> pb.Model:
    groups = [
        pb.Group(
            name=name,
            layers=group.layers,
            kv_heads=group.kv_heads,
            head_dim=group.head_dim,
            dtype=dtype_name(group.dtype),
            planes=group.planes,
            window=group.window,
            state=group.state,
            encoding=group.encoding,
        )
        for name, group in model.groups.items()
    ]
    return pb.Model(
        name=model.name,
        block_tokens=model.block_tokens,
        groups=groups,
        key_scheme=model._key_scheme,
    )


async def write_model(model: Model) -> pb.Model:
    """`model_message`, on a thread if need be."""
    if sum(len(group.layers) for group in model.groups.values()) > _QUICK_LAYERS:
        return await asyncio.to_thread(model_message, model)
    return model_message(model)


def is_slow_to_read(model: pb.Model, shards: Sequence[pb.Shard] = ()) -> bool:
    """Whether a model, and its shards' regions, would take the event loop over a millisecond."""
    groups = len(model.groups)
    if (groups or 1) * (len(shards) or 1) > _QUICK_REGIONS:
        return True
    layers = sum(len(group.layers) for group in model.groups[:])
    return layers + sum(len(shard.layers) for shard in shards[:]) > _QUICK_LAYERS


async def read_model(message: pb.Model, tenant: str) -> Model:
    """`model_from`, on a thread if need be."""
    if is_slow_to_read(message):
        return await asyncio.to_thread(model_from, message, tenant)
    return model_from(message, tenant)


def model_from(message: pb.Model, tenant: str = OPERATOR) -> Model:
    limits.at_most(len(message.groups), limits.MAX_GROUPS, "groups")
    message.DiscardUnknownFields()  # or the cache would keep them, whatever their size
    # One at a time, since protobuf keeps the GIL.
    groups = tuple([group.SerializeToString() for group in message.groups[:]])
    return _parse_model(message.key_scheme or 1, message.name, message.block_tokens, groups, tenant)


@lru_cache(256)
def _parse_model(
    key_scheme: int, name: str, block_tokens: int, serialized: tuple[bytes, ...], tenant: str
) -> Model:
    messages = [pb.Group.FromString(data) for data in serialized]
    limits.at_most(max((len(g.layers) for g in messages), default=0), limits.MAX_LAYERS, "layers")
    groups = {
        group.name or DEFAULT_GROUP: Group(
            layers=group.layers[:],
            kv_heads=group.kv_heads,
            head_dim=group.head_dim,
            dtype=group.dtype,
            planes=group.planes or 2,
            window=group.window or None,
            state=group.state,
            encoding=group.encoding,
        )
        for group in messages
    }
    if len(groups) < len(messages):
        raise errors.InvalidRequest("two groups have the same name; give each its own")
    return model_under(key_scheme, name, block_tokens, groups, tenant)


def shard_message(shard: Shard) -> pb.Shard:
    return pb.Shard(
        tp_rank=shard.tp[0],
        tp_size=shard.tp[1],
        layers=shard.layers,
        dcp_rank=shard.dcp[0],
        dcp_size=shard.dcp[1],
        pcp_rank=shard.pcp[0],
        pcp_size=shard.pcp[1],
        interleave=shard.interleave,
    )


def shard_from(message: pb.Shard) -> Shard:
    limits.at_most(len(message.layers), limits.MAX_LAYERS, "layers")
    return Shard(
        tp=(message.tp_rank, message.tp_size or 1),
        layers=message.layers[:] or None,
        dcp=(message.dcp_rank, message.dcp_size or 1),
        pcp=(message.pcp_rank, message.pcp_size or 1),
        interleave=message.interleave or 1,
    )


def shards_from(message: pb.Blocks) -> tuple[Shard, ...]:
    limits.at_most(len(message.shards), limits.MAX_SHARDS, "shards")
    return tuple(map(shard_from, message.shards[:]))


def transfer_reply(request_id: int, error: errors.Error) -> pb.TransferReply:
    reply = pb.TransferReply(id=request_id, message=status_text(error))
    if isinstance(error, errors.Miss):
        reply.result, reply.count = reply.MISS, error.loaded
    elif isinstance(error, errors.PoolFull):
        reply.result, reply.count = reply.POOL_FULL, error.stored
    elif isinstance(error, errors.InvalidRequest):
        reply.result = reply.INVALID
    else:
        reply.result = reply.UNAVAILABLE
    return reply


def transfer_error(reply: pb.TransferReply) -> errors.Error | None:
    match reply.result:
        case reply.DONE:
            return None
        case reply.MISS:
            return errors.Miss(reply.message, reply.count)
        case reply.POOL_FULL:
            return errors.PoolFull(reply.message, reply.count)
        case reply.INVALID:
            return errors.InvalidRequest(reply.message)
    return errors.Unavailable(reply.message)


def status_text(error: errors.Error) -> str:
    """A message that fits gRPC's 8 KiB of trailers, whatever input it quotes."""
    text = str(error)
    return text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}"


def layers_packet(request_id: int, layers: Sequence[int]) -> bytes:
    return struct.pack(f"<cQ{len(layers)}I", FD_SOCKET_LAYERS, request_id, *layers)


def unpack_layers(packed: bytes) -> tuple[int, ...]:
    """The layers that follow a packet's `LAYERS_HEAD`."""
    return struct.unpack(f"<{len(packed) // 4}I", packed)


def reply_packet(reply: pb.TransferReply) -> bytes:
    return FD_SOCKET_REPLY + reply.SerializeToString()


def done_packet(request_id: int) -> bytes:
    """The reply to a request on the fd socket that has ended well."""
    return reply_packet(pb.TransferReply(id=request_id))
