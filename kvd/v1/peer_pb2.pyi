from kvd.v1 import kvd_pb2 as _kvd_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FromReader(_message.Message):
    __slots__ = ("open", "write", "greeted")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    GREETED_FIELD_NUMBER: _ClassVar[int]
    open: Open
    write: Write
    greeted: str
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., write: _Optional[_Union[Write, _Mapping]] = ..., greeted: _Optional[str] = ...) -> None: ...

class FromSource(_message.Message):
    __slots__ = ("failure", "offer", "greeting", "written")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    failure: str
    offer: Offer
    greeting: str
    written: int
    def __init__(self, failure: _Optional[str] = ..., offer: _Optional[_Union[Offer, _Mapping]] = ..., greeting: _Optional[str] = ..., written: _Optional[int] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("oldest_version", "newest_version", "timeout", "ticket", "model", "groups", "keys", "tenant")
    OLDEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    NEWEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    oldest_version: int
    newest_version: int
    timeout: float
    ticket: str
    model: _kvd_pb2.Model
    groups: _containers.RepeatedScalarFieldContainer[str]
    keys: bytes
    tenant: str
    def __init__(self, oldest_version: _Optional[int] = ..., newest_version: _Optional[int] = ..., timeout: _Optional[float] = ..., ticket: _Optional[str] = ..., model: _Optional[_Union[_kvd_pb2.Model, _Mapping]] = ..., groups: _Optional[_Iterable[str]] = ..., keys: _Optional[bytes] = ..., tenant: _Optional[str] = ...) -> None: ...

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
    __slots__ = ("version", "groups", "cleared")
    class Shape(_message.Message):
        __slots__ = ("pieces", "growing")
        PIECES_FIELD_NUMBER: _ClassVar[int]
        GROWING_FIELD_NUMBER: _ClassVar[int]
        pieces: _containers.RepeatedCompositeFieldContainer[Piece]
        growing: bool
        def __init__(self, pieces: _Optional[_Iterable[_Union[Piece, _Mapping]]] = ..., growing: bool = ...) -> None: ...
    class Group(_message.Message):
        __slots__ = ("shapes", "kinds")
        SHAPES_FIELD_NUMBER: _ClassVar[int]
        KINDS_FIELD_NUMBER: _ClassVar[int]
        shapes: _containers.RepeatedCompositeFieldContainer[Offer.Shape]
        kinds: bytes
        def __init__(self, shapes: _Optional[_Iterable[_Union[Offer.Shape, _Mapping]]] = ..., kinds: _Optional[bytes] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    CLEARED_FIELD_NUMBER: _ClassVar[int]
    version: int
    groups: _containers.RepeatedCompositeFieldContainer[Offer.Group]
    cleared: int
    def __init__(self, version: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[Offer.Group, _Mapping]]] = ..., cleared: _Optional[int] = ...) -> None: ...

class Write(_message.Message):
    __slots__ = ("lanes", "copies")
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
    LANES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    lanes: _containers.RepeatedCompositeFieldContainer[Write.Lane]
    copies: _containers.RepeatedCompositeFieldContainer[Write.Copy]
    def __init__(self, lanes: _Optional[_Iterable[_Union[Write.Lane, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[Write.Copy, _Mapping]]] = ...) -> None: ...
