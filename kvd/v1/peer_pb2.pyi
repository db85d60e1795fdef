from kvd.v1 import kvd_pb2 as _kvd_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FromReader(_message.Message):
    __slots__ = ("open", "write", "greeted", "introduced", "more_keys")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    GREETED_FIELD_NUMBER: _ClassVar[int]
    INTRODUCED_FIELD_NUMBER: _ClassVar[int]
    MORE_KEYS_FIELD_NUMBER: _ClassVar[int]
    open: Open
    write: Write
    greeted: str
    introduced: bool
    more_keys: bytes
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., write: _Optional[_Union[Write, _Mapping]] = ..., greeted: _Optional[str] = ..., introduced: bool = ..., more_keys: _Optional[bytes] = ...) -> None: ...

class FromSource(_message.Message):
    __slots__ = ("failure", "offer", "greeting", "written", "introduction")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    INTRODUCTION_FIELD_NUMBER: _ClassVar[int]
    failure: str
    offer: Offer
    greeting: str
    written: int
    introduction: Write.Lane
    def __init__(self, failure: _Optional[str] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., greeting: _Optional[str] = ..., written: _Optional[int] = ..., introduction: _Optional[_Union[Write.Lane, _Mapping]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("oldest_version", "newest_version", "timeout", "ticket", "model", "groups", "keys", "tenant", "key_count")
    OLDEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    NEWEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    KEY_COUNT_FIELD_NUMBER: _ClassVar[int]
    oldest_version: int
    newest_version: int
    timeout: float
    ticket: str
    model: _kvd_pb2.Model
    groups: _containers.RepeatedScalarFieldContainer[str]
    keys: bytes
    tenant: str
    key_count: int
    def __init__(self, oldest_version: _Optional[int] = ..., newest_version: _Optional[int] = ..., timeout: _Optional[float] = ..., ticket: _Optional[str] = ..., model: _Optional[_Union[_kvd_pb2.Model, _Mapping]] = ..., groups: _Optional[_Iterable[str]] = ..., keys: _Optional[bytes] = ..., tenant: _Optional[str] = ..., key_count: _Optional[int] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("layers", "heads", "tokens")
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    layers: bytes
    heads: bytes
    tokens: bytes
    def __init__(self, layers: _Optional[bytes] = ..., heads: _Optional[bytes] = ..., tokens: _Optional[bytes] = ...) -> None: ...

class Piece(_message.Message):
    __slots__ = ("frame", "order", "packing", "layers", "length", "page_tokens")
    class Packing(_message.Message):
        __slots__ = ("ranks", "interleave", "page_tokens")
        RANKS_FIELD_NUMBER: _ClassVar[int]
        INTERLEAVE_FIELD_NUMBER: _ClassVar[int]
        PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
        ranks: int
        interleave: int
        page_tokens: int
        def __init__(self, ranks: _Optional[int] = ..., interleave: _Optional[int] = ..., page_tokens: _Optional[int] = ...) -> None: ...
    FRAME_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    PACKING_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    frame: Region
    order: str
    packing: Piece.Packing
    layers: bytes
    length: int
    page_tokens: int
    def __init__(self, frame: _Optional[_Union[Region, _Mapping]] = ..., order: _Optional[str] = ..., packing: _Optional[_Union[Piece.Packing, _Mapping]] = ..., layers: _Optional[bytes] = ..., length: _Optional[int] = ..., page_tokens: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("version", "groups", "cleared", "libfabric", "direct", "process")
    class Shape(_message.Message):
        __slots__ = ("pieces", "growing")
        PIECES_FIELD_NUMBER: _ClassVar[int]
        GROWING_FIELD_NUMBER: _ClassVar[int]
        pieces: _containers.RepeatedCompositeFieldContainer[Piece]
        growing: bool
        def __init__(self, pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ..., growing: bool = ...) -> None: ...
    class Group(_message.Message):
        __slots__ = ("shapes", "kinds", "repeats")
        SHAPES_FIELD_NUMBER: _ClassVar[int]
        KINDS_FIELD_NUMBER: _ClassVar[int]
        REPEATS_FIELD_NUMBER: _ClassVar[int]
        shapes: _containers.RepeatedCompositeFieldContainer[Offer.Shape]
        kinds: bytes
        repeats: bytes
        def __init__(self, shapes: _Optional[_Iterable[_Union[Offer.Shape, _Mapping]]] = ..., kinds: _Optional[bytes] = ..., repeats: _Optional[bytes] = ...) -> None: ...
    class Process(_message.Message):
        __slots__ = ("pid_namespace", "pid", "mark_address", "mark")
        PID_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        PID_FIELD_NUMBER: _ClassVar[int]
        MARK_ADDRESS_FIELD_NUMBER: _ClassVar[int]
        MARK_FIELD_NUMBER: _ClassVar[int]
        pid_namespace: int
        pid: int
        mark_address: int
        mark: bytes
        def __init__(self, pid_namespace: _Optional[int] = ..., pid: _Optional[int] = ..., mark_address: _Optional[int] = ..., mark: _Optional[bytes] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    CLEARED_FIELD_NUMBER: _ClassVar[int]
    LIBFABRIC_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    version: int
    groups: _containers.RepeatedCompositeFieldContainer[Offer.Group]
    cleared: int
    libfabric: bool
    direct: bool
    process: Offer.Process
    def __init__(self, version: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Offer.Group, _Mapping]]] = ..., cleared: _Optional[int] = ..., libfabric: bool = ..., direct: bool = ..., process: _Optional[_Union[Offer.Process, _Mapping]] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("lanes", "copies", "direct", "receipt")
    class Copy(_message.Message):
        __slots__ = ("group", "piece", "region", "keys", "slots")
        GROUP_FIELD_NUMBER: _ClassVar[int]
        PIECE_FIELD_NUMBER: _ClassVar[int]
        REGION_FIELD_NUMBER: _ClassVar[int]
        KEYS_FIELD_NUMBER: _ClassVar[int]
        SLOTS_FIELD_NUMBER: _ClassVar[int]
        group: int
        piece: Piece
        region: Region
        keys: bytes
        slots: bytes
        def __init__(self, group: _Optional[int] = ..., piece: _Optional[_Union[Piece, _Mapping]] = ..., region: _Optional[_Union[Region, _Mapping]] = ..., keys: _Optional[bytes] = ..., slots: _Optional[bytes] = ...) -> None: ...
    class Lane(_message.Message):
        __slots__ = ("metadata", "checksum")
        METADATA_FIELD_NUMBER: _ClassVar[int]
        CHECKSUM_FIELD_NUMBER: _ClassVar[int]
        metadata: bytes
        checksum: bytes
        def __init__(self, metadata: _Optional[bytes] = ..., checksum: _Optional[bytes] = ...) -> None: ...
    class Direct(_message.Message):
        __slots__ = ("port", "listener", "token", "reads_memory")
        PORT_FIELD_NUMBER: _ClassVar[int]
        LISTENER_FIELD_NUMBER: _ClassVar[int]
        TOKEN_FIELD_NUMBER: _ClassVar[int]
        READS_MEMORY_FIELD_NUMBER: _ClassVar[int]
        port: int
        listener: bytes
        token: bytes
        reads_memory: bool
        def __init__(self, port: _Optional[int] = ..., listener: _Optional[bytes] = ..., token: _Optional[bytes] = ..., reads_memory: bool = ...) -> None: ...
    LANES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    lanes: _containers.RepeatedCompositeFieldContainer[Write.Lane]
    copies: _containers.RepeatedCompositeFieldContainer[Write.Copy]
    direct: Write.Direct
    receipt: str
    def __init__(self, lanes: _Optional[_Iterable[_Union[Write.Lane, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[Write.Copy, _Mapping]]] = ..., direct: _Optional[_Union[Write.Direct, _Mapping]] = ..., receipt: _Optional[str] = ...) -> None: ...
