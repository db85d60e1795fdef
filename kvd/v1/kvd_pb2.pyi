from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TIER_UNSPECIFIED: _ClassVar[Tier]
    POOL: _ClassVar[Tier]
    DISK: _ClassVar[Tier]
TIER_UNSPECIFIED: Tier
POOL: Tier
DISK: Tier

class Model(_message.Message):
    __slots__ = ("name", "block_tokens", "groups", "key_scheme")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    KEY_SCHEME_FIELD_NUMBER: _ClassVar[int]
    name: str
    block_tokens: int
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    key_scheme: int
    def __init__(self, name: _Optional[str] = ..., block_tokens: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., key_scheme: _Optional[int] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ("name", "layers", "kv_heads", "head_dim", "dtype", "planes", "window", "state", "encoding")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    PLANES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    name: str
    layers: _containers.RepeatedScalarFieldContainer[int]
    kv_heads: int
    head_dim: int
    dtype: str
    planes: int
    window: int
    state: bool
    encoding: str
    def __init__(self, name: _Optional[str] = ..., layers: _Optional[_Iterable[int]] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., dtype: _Optional[str] = ..., planes: _Optional[int] = ..., window: _Optional[int] = ..., state: bool = ..., encoding: _Optional[str] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("tp_rank", "tp_size", "layers", "dcp_rank", "dcp_size", "pcp_rank", "pcp_size", "interleave")
    TP_RANK_FIELD_NUMBER: _ClassVar[int]
    TP_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    DCP_RANK_FIELD_NUMBER: _ClassVar[int]
    DCP_SIZE_FIELD_NUMBER: _ClassVar[int]
    PCP_RANK_FIELD_NUMBER: _ClassVar[int]
    PCP_SIZE_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
    tp_rank: int
    tp_size: int
    layers: _containers.RepeatedScalarFieldContainer[int]
    dcp_rank: int
    dcp_size: int
    pcp_rank: int
    pcp_size: int
    interleave: int
    def __init__(self, tp_rank: _Optional[int] = ..., tp_size: _Optional[int] = ..., layers: _Optional[_Iterable[int]] = ..., dcp_rank: _Optional[int] = ..., dcp_size: _Optional[int] = ..., pcp_rank: _Optional[int] = ..., pcp_size: _Optional[int] = ..., interleave: _Optional[int] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("attachment", "model", "group", "shard", "layout", "memories", "tensors", "values", "staged", "probe", "fallback", "device_budget")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MEMORIES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_BUDGET_FIELD_NUMBER: _ClassVar[int]
    attachment: bytes
    model: Model
    group: str
    shard: Shard
    layout: str
    memories: _containers.RepeatedCompositeFieldContainer[Memory]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    values: _containers.RepeatedCompositeFieldContainer[Tensor]
    staged: bool
    probe: Probe
    fallback: str
    device_budget: int
    def __init__(self, attachment: _Optional[bytes] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., group: _Optional[str] = ..., shard: _Optional[_Union[Shard, _Mapping]] = ..., layout: _Optional[str] = ..., memories: _Optional[_Iterable[_Union[Memory, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., values: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., staged: bool = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., fallback: _Optional[str] = ..., device_budget: _Optional[int] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("memfd", "cuda", "vmm")
    MEMFD_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    VMM_FIELD_NUMBER: _ClassVar[int]
    memfd: int
    cuda: CudaMemory
    vmm: VmmMemory
    def __init__(self, memfd: _Optional[int] = ..., cuda: _Optional[_Union[CudaMemory, _Mapping]] = ..., vmm: _Optional[_Union[VmmMemory, _Mapping]] = ...) -> None: ...

class CudaMemory(_message.Message):
    __slots__ = ("device", "handle")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    device: bytes
    handle: bytes
    def __init__(self, device: _Optional[bytes] = ..., handle: _Optional[bytes] = ...) -> None: ...

class VmmMemory(_message.Message):
    __slots__ = ("device", "allocations")
    class Allocation(_message.Message):
        __slots__ = ("fd", "size")
        FD_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        fd: int
        size: int
        def __init__(self, fd: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ALLOCATIONS_FIELD_NUMBER: _ClassVar[int]
    device: bytes
    allocations: _containers.RepeatedCompositeFieldContainer[VmmMemory.Allocation]
    def __init__(self, device: _Optional[bytes] = ..., allocations: _Optional[_Iterable[_Union[VmmMemory.Allocation, _Mapping]]] = ...) -> None: ...

class GpuNeedsRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: bytes
    def __init__(self, device: _Optional[bytes] = ...) -> None: ...

class GpuNeedsReply(_message.Message):
    __slots__ = ("device_bytes", "pinning_bytes")
    DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNING_BYTES_FIELD_NUMBER: _ClassVar[int]
    device_bytes: int
    pinning_bytes: int
    def __init__(self, device_bytes: _Optional[int] = ..., pinning_bytes: _Optional[int] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("memory", "offset", "content")
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    memory: int
    offset: int
    content: bytes
    def __init__(self, memory: _Optional[int] = ..., offset: _Optional[int] = ..., content: _Optional[bytes] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("memory", "offset", "shape", "strides", "dtype")
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    memory: int
    offset: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    strides: _containers.RepeatedScalarFieldContainer[int]
    dtype: str
    def __init__(self, memory: _Optional[int] = ..., offset: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., strides: _Optional[_Iterable[int]] = ..., dtype: _Optional[str] = ...) -> None: ...

class AttachReply(_message.Message):
    __slots__ = ("fd_socket_transfers", "drops_abandoned_puts", "fd_socket_layers")
    FD_SOCKET_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    DROPS_ABANDONED_PUTS_FIELD_NUMBER: _ClassVar[int]
    FD_SOCKET_LAYERS_FIELD_NUMBER: _ClassVar[int]
    fd_socket_transfers: bool
    drops_abandoned_puts: bool
    fd_socket_layers: bool
    def __init__(self, fd_socket_transfers: bool = ..., drops_abandoned_puts: bool = ..., fd_socket_layers: bool = ...) -> None: ...

class TransferRequest(_message.Message):
    __slots__ = ("attachment", "id", "op", "keys", "pages", "layers", "tail", "more", "may_decline")
    class Op(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        OP_UNSPECIFIED: _ClassVar[TransferRequest.Op]
        PUT: _ClassVar[TransferRequest.Op]
        GET: _ClassVar[TransferRequest.Op]
    OP_UNSPECIFIED: TransferRequest.Op
    PUT: TransferRequest.Op
    GET: TransferRequest.Op
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    MAY_DECLINE_FIELD_NUMBER: _ClassVar[int]
    attachment: bytes
    id: int
    op: TransferRequest.Op
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    pages: _containers.RepeatedScalarFieldContainer[int]
    layers: _containers.RepeatedScalarFieldContainer[int]
    tail: int
    more: bool
    may_decline: bool
    def __init__(self, attachment: _Optional[bytes] = ..., id: _Optional[int] = ..., op: _Optional[_Union[TransferRequest.Op, str]] = ..., keys: _Optional[_Iterable[bytes]] = ..., pages: _Optional[_Iterable[int]] = ..., layers: _Optional[_Iterable[int]] = ..., tail: _Optional[int] = ..., more: bool = ..., may_decline: bool = ...) -> None: ...

class TransferReply(_message.Message):
    __slots__ = ("id", "result", "count", "message")
    class Result(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        DONE: _ClassVar[TransferReply.Result]
        INVALID: _ClassVar[TransferReply.Result]
        MISS: _ClassVar[TransferReply.Result]
        POOL_FULL: _ClassVar[TransferReply.Result]
        UNAVAILABLE: _ClassVar[TransferReply.Result]
    DONE: TransferReply.Result
    INVALID: TransferReply.Result
    MISS: TransferReply.Result
    POOL_FULL: TransferReply.Result
    UNAVAILABLE: TransferReply.Result
    ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    id: int
    result: TransferReply.Result
    count: int
    message: str
    def __init__(self, id: _Optional[int] = ..., result: _Optional[_Union[TransferReply.Result, str]] = ..., count: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class Inline(_message.Message):
    __slots__ = ("model", "group", "shard", "keys", "layout", "tail")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    model: Model
    group: str
    shard: Shard
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    layout: str
    tail: int
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., group: _Optional[str] = ..., shard: _Optional[_Union[Shard, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., layout: _Optional[str] = ..., tail: _Optional[int] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("blocks", "data")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    blocks: Inline
    data: bytes
    def __init__(self, blocks: _Optional[_Union[Inline, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class PutReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: Inline
    def __init__(self, blocks: _Optional[_Union[Inline, _Mapping]] = ...) -> None: ...

class GetReply(_message.Message):
    __slots__ = ("loaded", "data")
    LOADED_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    loaded: int
    data: bytes
    def __init__(self, loaded: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Blocks(_message.Message):
    __slots__ = ("model", "keys", "shards")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    model: Model
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ...) -> None: ...

class LookupReply(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class LeaseRequest(_message.Message):
    __slots__ = ("blocks", "ttl", "pending")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    PENDING_FIELD_NUMBER: _ClassVar[int]
    blocks: Blocks
    ttl: float
    pending: bool
    def __init__(self, blocks: _Optional[_Union[Blocks, _Mapping]] = ..., ttl: _Optional[float] = ..., pending: bool = ...) -> None: ...

class LeaseReply(_message.Message):
    __slots__ = ("count", "ticket", "crowded", "explanation")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    CROWDED_FIELD_NUMBER: _ClassVar[int]
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    count: int
    ticket: str
    crowded: bool
    explanation: Explanation
    def __init__(self, count: _Optional[int] = ..., ticket: _Optional[str] = ..., crowded: bool = ..., explanation: _Optional[_Union[Explanation, _Mapping]] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("tiers", "lost", "cause")
    TIERS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    tiers: bytes
    lost: int
    cause: str
    def __init__(self, tiers: _Optional[bytes] = ..., lost: _Optional[int] = ..., cause: _Optional[str] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    def __init__(self, ticket: _Optional[str] = ...) -> None: ...

class RenewReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: str
    def __init__(self, ticket: _Optional[str] = ...) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("blocks", "tickets")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    blocks: Blocks
    tickets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, blocks: _Optional[_Union[Blocks, _Mapping]] = ..., tickets: _Optional[_Iterable[str]] = ...) -> None: ...

class RemoveRequest(_message.Message):
    __slots__ = ("model", "keys")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    model: Model
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class RemoveReply(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("model", "cursor", "skip_snapshot")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SKIP_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    model: Model
    cursor: bytes
    skip_snapshot: bool
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., cursor: _Optional[bytes] = ..., skip_snapshot: bool = ...) -> None: ...

class WatchReply(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("kind", "tier", "group", "keys", "key_size", "cursor")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Event.Kind]
        STORED: _ClassVar[Event.Kind]
        REMOVED: _ClassVar[Event.Kind]
        SYNCED: _ClassVar[Event.Kind]
        LOST: _ClassVar[Event.Kind]
    KIND_UNSPECIFIED: Event.Kind
    STORED: Event.Kind
    REMOVED: Event.Kind
    SYNCED: Event.Kind
    LOST: Event.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEY_SIZE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    kind: Event.Kind
    tier: Tier
    group: str
    keys: bytes
    key_size: int
    cursor: bytes
    def __init__(self, kind: _Optional[_Union[Event.Kind, str]] = ..., tier: _Optional[_Union[Tier, str]] = ..., group: _Optional[str] = ..., keys: _Optional[bytes] = ..., key_size: _Optional[int] = ..., cursor: _Optional[bytes] = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ("model", "keys")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    model: Model
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class LocateReply(_message.Message):
    __slots__ = ("places",)
    class Place(_message.Message):
        __slots__ = ("tier", "group", "held")
        TIER_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        HELD_FIELD_NUMBER: _ClassVar[int]
        tier: Tier
        group: str
        held: bytes
        def __init__(self, tier: _Optional[_Union[Tier, str]] = ..., group: _Optional[str] = ..., held: _Optional[bytes] = ...) -> None: ...
    PLACES_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[LocateReply.Place]
    def __init__(self, places: _Optional[_Iterable[_Union[LocateReply.Place, _Mapping]]] = ...) -> None: ...

class RetainRequest(_message.Message):
    __slots__ = ("model", "keys", "id", "ttl")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    model: Model
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    id: str
    ttl: float
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., keys: _Optional[_Iterable[bytes]] = ..., id: _Optional[str] = ..., ttl: _Optional[float] = ...) -> None: ...

class RetainReply(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class UnretainRequest(_message.Message):
    __slots__ = ("model", "id")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    model: Model
    id: str
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., id: _Optional[str] = ...) -> None: ...

class UnretainReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Part(_message.Message):
    __slots__ = ("name", "value")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model", "title", "parts")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    model: Model
    title: str
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., title: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ...) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("near_matches",)
    NEAR_MATCHES_FIELD_NUMBER: _ClassVar[int]
    near_matches: _containers.RepeatedCompositeFieldContainer[NearMatch]
    def __init__(self, near_matches: _Optional[_Iterable[_Union[NearMatch, _Mapping]]] = ...) -> None: ...

class NearMatch(_message.Message):
    __slots__ = ("model", "title", "blocks", "differences")
    class Difference(_message.Message):
        __slots__ = ("part", "own", "stored")
        PART_FIELD_NUMBER: _ClassVar[int]
        OWN_FIELD_NUMBER: _ClassVar[int]
        STORED_FIELD_NUMBER: _ClassVar[int]
        part: str
        own: str
        stored: str
        def __init__(self, part: _Optional[str] = ..., own: _Optional[str] = ..., stored: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TITLE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    model: str
    title: str
    blocks: int
    differences: _containers.RepeatedCompositeFieldContainer[NearMatch.Difference]
    def __init__(self, model: _Optional[str] = ..., title: _Optional[str] = ..., blocks: _Optional[int] = ..., differences: _Optional[_Iterable[_Union[NearMatch.Difference, _Mapping]]] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("hit", "handoff", "missed")
    class HitEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class MissedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    HIT_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    hit: _containers.ScalarMap[str, int]
    handoff: int
    missed: _containers.ScalarMap[str, int]
    def __init__(self, hit: _Optional[_Mapping[str, int]] = ..., handoff: _Optional[int] = ..., missed: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("model", "tokens")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    model: Model
    tokens: Tokens
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ...) -> None: ...

class ReportReply(_message.Message):
    __slots__ = ("described",)
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    described: bool
    def __init__(self, described: bool = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("version", "uptime_seconds", "pool", "models", "workers", "leases", "tenants", "tenant", "drives", "disk_models", "disk_loading", "tokens", "described", "tiers", "tenant_tokens", "peers", "watchers", "retentions")
    class Pool(_message.Message):
        __slots__ = ("capacity_bytes", "free_bytes", "stored_bytes", "reserved_bytes", "quarantined_bytes", "leased_bytes", "blocks")
        CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
        FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
        STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
        RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
        QUARANTINED_BYTES_FIELD_NUMBER: _ClassVar[int]
        LEASED_BYTES_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        capacity_bytes: int
        free_bytes: int
        stored_bytes: int
        reserved_bytes: int
        quarantined_bytes: int
        leased_bytes: int
        blocks: int
        def __init__(self, capacity_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., reserved_bytes: _Optional[int] = ..., quarantined_bytes: _Optional[int] = ..., leased_bytes: _Optional[int] = ..., blocks: _Optional[int] = ...) -> None: ...
    class Stored(_message.Message):
        __slots__ = ("model", "group", "blocks", "bytes", "tenant", "block_tokens", "title")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
        TITLE_FIELD_NUMBER: _ClassVar[int]
        model: str
        group: str
        blocks: int
        bytes: int
        tenant: str
        block_tokens: int
        title: str
        def __init__(self, model: _Optional[str] = ..., group: _Optional[str] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., tenant: _Optional[str] = ..., block_tokens: _Optional[int] = ..., title: _Optional[str] = ...) -> None: ...
    class Worker(_message.Message):
        __slots__ = ("pid", "uid", "model", "group", "shard", "layout", "path", "tenant")
        PID_FIELD_NUMBER: _ClassVar[int]
        UID_FIELD_NUMBER: _ClassVar[int]
        MODEL_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        SHARD_FIELD_NUMBER: _ClassVar[int]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        PATH_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        pid: int
        uid: int
        model: str
        group: str
        shard: Shard
        layout: str
        path: str
        tenant: str
        def __init__(self, pid: _Optional[int] = ..., uid: _Optional[int] = ..., model: _Optional[str] = ..., group: _Optional[str] = ..., shard: _Optional[_Union[Shard, _Mapping]] = ..., layout: _Optional[str] = ..., path: _Optional[str] = ..., tenant: _Optional[str] = ...) -> None: ...
    class Leases(_message.Message):
        __slots__ = ("model", "count", "blocks", "tenant")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        model: str
        count: int
        blocks: int
        tenant: str
        def __init__(self, model: _Optional[str] = ..., count: _Optional[int] = ..., blocks: _Optional[int] = ..., tenant: _Optional[str] = ...) -> None: ...
    class Tenant(_message.Message):
        __slots__ = ("name", "socket", "share_bytes", "stored_bytes", "blocks", "disk_bytes", "workers", "leases", "leased_bytes", "evictions")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SOCKET_FIELD_NUMBER: _ClassVar[int]
        SHARE_BYTES_FIELD_NUMBER: _ClassVar[int]
        STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        DISK_BYTES_FIELD_NUMBER: _ClassVar[int]
        WORKERS_FIELD_NUMBER: _ClassVar[int]
        LEASES_FIELD_NUMBER: _ClassVar[int]
        LEASED_BYTES_FIELD_NUMBER: _ClassVar[int]
        EVICTIONS_FIELD_NUMBER: _ClassVar[int]
        name: str
        socket: str
        share_bytes: int
        stored_bytes: int
        blocks: int
        disk_bytes: int
        workers: int
        leases: int
        leased_bytes: int
        evictions: int
        def __init__(self, name: _Optional[str] = ..., socket: _Optional[str] = ..., share_bytes: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., blocks: _Optional[int] = ..., disk_bytes: _Optional[int] = ..., workers: _Optional[int] = ..., leases: _Optional[int] = ..., leased_bytes: _Optional[int] = ..., evictions: _Optional[int] = ...) -> None: ...
    class Drive(_message.Message):
        __slots__ = ("path", "capacity_bytes", "used_bytes", "problem")
        PATH_FIELD_NUMBER: _ClassVar[int]
        CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
        USED_BYTES_FIELD_NUMBER: _ClassVar[int]
        PROBLEM_FIELD_NUMBER: _ClassVar[int]
        path: str
        capacity_bytes: int
        used_bytes: int
        problem: str
        def __init__(self, path: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...
    class Described(_message.Message):
        __slots__ = ("model", "title", "tenant", "parts", "running", "tokens", "near_matches")
        MODEL_FIELD_NUMBER: _ClassVar[int]
        TITLE_FIELD_NUMBER: _ClassVar[int]
        TENANT_FIELD_NUMBER: _ClassVar[int]
        PARTS_FIELD_NUMBER: _ClassVar[int]
        RUNNING_FIELD_NUMBER: _ClassVar[int]
        TOKENS_FIELD_NUMBER: _ClassVar[int]
        NEAR_MATCHES_FIELD_NUMBER: _ClassVar[int]
        model: str
        title: str
        tenant: str
        parts: _containers.RepeatedCompositeFieldContainer[Part]
        running: bool
        tokens: Tokens
        near_matches: _containers.RepeatedCompositeFieldContainer[NearMatch]
        def __init__(self, model: _Optional[str] = ..., title: _Optional[str] = ..., tenant: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., running: bool = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ..., near_matches: _Optional[_Iterable[_Union[NearMatch, _Mapping]]] = ...) -> None: ...
    class TierUse(_message.Message):
        __slots__ = ("tier", "capacity_bytes", "stored_bytes", "retained_bytes")
        TIER_FIELD_NUMBER: _ClassVar[int]
        CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
        STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
        RETAINED_BYTES_FIELD_NUMBER: _ClassVar[int]
        tier: str
        capacity_bytes: int
        stored_bytes: int
        retained_bytes: int
        def __init__(self, tier: _Optional[str] = ..., capacity_bytes: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., retained_bytes: _Optional[int] = ...) -> None: ...
    class Peers(_message.Message):
        __slots__ = ("address", "unhealthy", "directory", "pulled_bytes")
        class PulledBytesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: int
            def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        UNHEALTHY_FIELD_NUMBER: _ClassVar[int]
        DIRECTORY_FIELD_NUMBER: _ClassVar[int]
        PULLED_BYTES_FIELD_NUMBER: _ClassVar[int]
        address: str
        unhealthy: _containers.RepeatedScalarFieldContainer[str]
        directory: str
        pulled_bytes: _containers.ScalarMap[str, int]
        def __init__(self, address: _Optional[str] = ..., unhealthy: _Optional[_Iterable[str]] = ..., directory: _Optional[str] = ..., pulled_bytes: _Optional[_Mapping[str, int]] = ...) -> None: ...
    class TenantTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Tokens
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Tokens, _Mapping]] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    DRIVES_FIELD_NUMBER: _ClassVar[int]
    DISK_MODELS_FIELD_NUMBER: _ClassVar[int]
    DISK_LOADING_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DESCRIBED_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    TENANT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    WATCHERS_FIELD_NUMBER: _ClassVar[int]
    RETENTIONS_FIELD_NUMBER: _ClassVar[int]
    version: str
    uptime_seconds: float
    pool: StatusReply.Pool
    models: _containers.RepeatedCompositeFieldContainer[StatusReply.Stored]
    workers: _containers.RepeatedCompositeFieldContainer[StatusReply.Worker]
    leases: _containers.RepeatedCompositeFieldContainer[StatusReply.Leases]
    tenants: _containers.RepeatedCompositeFieldContainer[StatusReply.Tenant]
    tenant: str
    drives: _containers.RepeatedCompositeFieldContainer[StatusReply.Drive]
    disk_models: _containers.RepeatedCompositeFieldContainer[StatusReply.Stored]
    disk_loading: bool
    tokens: Tokens
    described: _containers.RepeatedCompositeFieldContainer[StatusReply.Described]
    tiers: _containers.RepeatedCompositeFieldContainer[StatusReply.TierUse]
    tenant_tokens: _containers.MessageMap[str, Tokens]
    peers: StatusReply.Peers
    watchers: int
    retentions: int
    def __init__(self, version: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., pool: _Optional[_Union[StatusReply.Pool, _Mapping]] = ..., models: _Optional[_Iterable[_Union[StatusReply.Stored, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[StatusReply.Worker, _Mapping]]] = ..., leases: _Optional[_Iterable[_Union[StatusReply.Leases, _Mapping]]] = ..., tenants: _Optional[_Iterable[_Union[StatusReply.Tenant, _Mapping]]] = ..., tenant: _Optional[str] = ..., drives: _Optional[_Iterable[_Union[StatusReply.Drive, _Mapping]]] = ..., disk_models: _Optional[_Iterable[_Union[StatusReply.Stored, _Mapping]]] = ..., disk_loading: bool = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ..., described: _Optional[_Iterable[_Union[StatusReply.Described, _Mapping]]] = ..., tiers: _Optional[_Iterable[_Union[StatusReply.TierUse, _Mapping]]] = ..., tenant_tokens: _Optional[_Mapping[str, Tokens]] = ..., peers: _Optional[_Union[StatusReply.Peers, _Mapping]] = ..., watchers: _Optional[int] = ..., retentions: _Optional[int] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("model", "tenant", "cluster", "timeout")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    model: str
    tenant: str
    cluster: bool
    timeout: float
    def __init__(self, model: _Optional[str] = ..., tenant: _Optional[str] = ..., cluster: bool = ..., timeout: _Optional[float] = ...) -> None: ...

class ClearReply(_message.Message):
    __slots__ = ("blocks", "disk_blocks", "nodes")
    class Node(_message.Message):
        __slots__ = ("name", "state", "blocks", "disk_blocks", "problem")
        class State(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
            __slots__ = ()
            STATE_UNSPECIFIED: _ClassVar[ClearReply.Node.State]
            CLEARED: _ClassVar[ClearReply.Node.State]
            PENDING: _ClassVar[ClearReply.Node.State]
            DOWN: _ClassVar[ClearReply.Node.State]
            TOO_OLD: _ClassVar[ClearReply.Node.State]
            FAILED: _ClassVar[ClearReply.Node.State]
        STATE_UNSPECIFIED: ClearReply.Node.State
        CLEARED: ClearReply.Node.State
        PENDING: ClearReply.Node.State
        DOWN: ClearReply.Node.State
        TOO_OLD: ClearReply.Node.State
        FAILED: ClearReply.Node.State
        NAME_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
        PROBLEM_FIELD_NUMBER: _ClassVar[int]
        name: str
        state: ClearReply.Node.State
        blocks: int
        disk_blocks: int
        problem: str
        def __init__(self, name: _Optional[str] = ..., state: _Optional[_Union[ClearReply.Node.State, str]] = ..., blocks: _Optional[int] = ..., disk_blocks: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DISK_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    disk_blocks: int
    nodes: _containers.RepeatedCompositeFieldContainer[ClearReply.Node]
    def __init__(self, blocks: _Optional[int] = ..., disk_blocks: _Optional[int] = ..., nodes: _Optional[_Iterable[_Union[ClearReply.Node, _Mapping]]] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("timeout",)
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    timeout: float
    def __init__(self, timeout: _Optional[float] = ...) -> None: ...

class FlushReply(_message.Message):
    __slots__ = ("unwritten_blocks",)
    UNWRITTEN_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    unwritten_blocks: int
    def __init__(self, unwritten_blocks: _Optional[int] = ...) -> None: ...
