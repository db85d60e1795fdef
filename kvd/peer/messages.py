"""Geometry to and from the peer protocol. All that is read is checked: another node wrote it."""

import asyncio
import hashlib
import itertools
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.inventory import Holding, Inventories, Inventory
from kvd.fetch.source import Copy
from kvd.geometry import limits
from kvd.geometry.model import Space
from kvd.geometry.piece import PIECE_LAYERS, Frame, Piece
from kvd.geometry.region import Region
from kvd.geometry.shard import Packing
from kvd.peer.direct.runs import TOKEN_BYTES
from kvd.v1 import peer_pb2 as pb

_T = TypeVar("_T")

# The versions that this release speaks. Keep the one before a new one for as long as fleets mix.
OLDEST_VERSION, NEWEST_VERSION = 1, 4
TENANT_VERSION = 3  # an earlier node would take a tenant's keys for the operator's
PARTS_VERSION = 4  # keys may come in parts, and an offer's kinds in runs

MAX_COPY_KEYS = 2048  # every release refuses more in one copy
PART_KEYS = 1 << 14  # gRPC copies a message whole, on the event loop

_MAX_PIECES = 1 << 16  # in all the shapes of a group
_MAX_LANES = 16
_STEP = 64  # pieces or shapes between two turns of the event loop


def malformed(what: str) -> PullFailed:
    """The error for a message that no kvd would send."""
    return PullFailed(f"the other node sent {what}; check that it is a kvd, and report this")


def agree_version(oldest: int, newest: int) -> int:
    """The newest version that both nodes speak. Raises PullFailed if there is none."""
    version = min(newest, NEWEST_VERSION)
    if version < max(oldest, OLDEST_VERSION):
        raise PullFailed(
            f"one node speaks versions {oldest} to {newest} of the peer protocol, and the other "
            f"{OLDEST_VERSION} to {NEWEST_VERSION}; upgrade the older kvd"
        )
    return version


def array_from(data: bytes, dtype: str, what: str) -> np.ndarray:
    if len(data) % np.dtype(dtype).itemsize:
        raise malformed(f"{what} that are cut short")
    return np.frombuffer(data, dtype)


def keys_from(data: bytes) -> np.ndarray:
    keys = array_from(data, "(5,)<u8", "keys")
    sizes = keys[:, 4]
    if len(keys) > limits.MAX_KEYS or ((sizes < 1) | (sizes > limits.MAX_KEY_BYTES)).any():
        raise malformed("too many keys, or one of a wrong size")
    return keys


def region_message(region: Region) -> pb.Region:
    layers, heads, tokens = map(_set_bytes, region)
    return pb.Region(layers=layers, heads=heads, tokens=tokens)


def region_from(message: pb.Region, within: Region) -> Region:
    region = Region(*map(_set_from, (message.layers, message.heads, message.tokens)))
    if region.empty or region & within != region:
        raise malformed("a region that is empty or out of bounds")
    return region


def as_offered(piece: Piece, version: int) -> Piece:
    """A piece as a reader is told of it. For version 1, the source makes a paged one plain."""
    return piece if version > 1 else piece._replace(frame=piece.frame.plain())


def piece_message(piece: Piece) -> pb.Piece:
    frame = piece.frame
    return pb.Piece(
        frame=region_message(frame.region),
        order=frame.order,
        page_tokens=frame.page_tokens,
        packing=pb.Piece.Packing(**frame.packing._asdict()) if frame.packing else None,
        layers=_set_bytes(piece.layers),
        length=piece.length,
    )


def piece_from(space: Space, message: pb.Piece) -> Piece:
    region, packing = region_from(message.frame, space.whole), None
    if message.HasField("packing"):
        given = message.packing
        packing = Packing(given.ranks, given.interleave, given.page_tokens)
    frame = Frame(space, region, message.order, packing, message.page_tokens)
    piece = Piece(frame, _set_from(message.layers), message.length)
    if (
        not frame.has_valid_order
        or region.layers.bit_count() > PIECE_LAYERS
        or not piece.layers
        or piece.layers & ~region.layers
        or not 1 <= piece.length <= space.block_tokens
    ):
        raise malformed("a piece that does not fit the model")
    packed = bool(space.group.encoding) and not space.group.state
    if packing:
        fits = packed and min(packing) > 0 and not region.tokens.bit_count() % packing.page_tokens
    else:
        fits = not packed or piece.region.empty
    if not fits:
        raise malformed("a piece whose packing does not fit the model")
    return piece


async def offer_message(version: int, inventories: Inventories) -> pb.Offer:
    offer, steps = pb.Offer(version=version), itertools.count(1)
    for holdings, kinds in inventories.values():
        group = offer.groups.add()
        if version >= PARTS_VERSION and len(kinds) > PART_KEYS:
            await asyncio.sleep(0)
            starts = np.append(0, np.flatnonzero(kinds[1:] != kinds[:-1]) + 1)
            if 2 * len(starts) < len(kinds):
                group.repeats = np.diff(starts, append=len(kinds)).astype("<u4").tobytes()
                kinds = kinds[starts]
        group.kinds = kinds.astype("<u4").tobytes()
        for shape, growing in holdings:
            pieces = [piece_message(as_offered(p, version)) async for p in _paced(shape, steps)]
            group.shapes.add(pieces=pieces, growing=growing)
    return offer


async def offer_from(offer: pb.Offer, spaces: Sequence[Space], keys: int) -> Inventories:
    agree_version(offer.version, offer.version)
    if len(offer.groups) != len(spaces):
        raise malformed("an offer of other groups")
    inventories, steps = {}, itertools.count(1)
    for space, group in zip(spaces, offer.groups, strict=True):
        kinds = array_from(group.kinds, "<u4", "blocks")
        repeats = array_from(group.repeats, "<u4", "blocks")
        if len(repeats) == len(kinds) and repeats.sum() == keys:
            await asyncio.sleep(0)
            kinds = kinds.repeat(repeats)
        elif len(repeats):
            raise malformed("an offer of other blocks")
        if len(kinds) != keys or (kinds >= len(group.shapes)).any():
            raise malformed("an offer of other blocks")
        if len(group.shapes) > keys + 1 or sum(len(s.pieces) for s in group.shapes) > _MAX_PIECES:
            raise malformed("an offer of too many pieces")
        holdings = []
        async for shape in _paced(group.shapes, steps):
            pieces = [piece_from(space, piece) async for piece in _paced(shape.pieces, steps)]
            holdings.append(Holding(tuple(pieces), shape.growing))
        inventories[space] = Inventory(holdings, kinds)
    return inventories


def copy_messages(group: int, copy: Copy) -> Iterator[pb.Write.Copy]:
    """A copy in parts that a source takes."""
    piece, region = piece_message(copy.piece), region_message(copy.frame.region)
    for start in range(0, len(copy.positions), MAX_COPY_KEYS):
        yield pb.Write.Copy(
            group=group,
            piece=piece,
            region=region,
            keys=copy.positions[start : start + MAX_COPY_KEYS].astype("<u4").tobytes(),
            slots=copy.addresses[start : start + MAX_COPY_KEYS].astype("<u8").tobytes(),
        )


def lane_messages(metadata: Sequence[bytes]) -> list[pb.Write.Lane]:
    return [pb.Write.Lane(metadata=one, checksum=hashlib.sha256(one).digest()) for one in metadata]


def lanes_from(lanes: Sequence[pb.Write.Lane]) -> list[bytes]:
    metadata = [lane.metadata for lane in lanes]
    if not 0 < len(set(metadata)) == len(metadata) <= _MAX_LANES:
        raise malformed("no lanes, too many, or one twice")
    for lane in lanes:
        if not lane.metadata or lane.checksum != hashlib.sha256(lane.metadata).digest():
            raise malformed("NIXL metadata that is corrupt")
    return metadata


def check_way(write: pb.Write) -> None:
    """Check what a `Write` says of the way to the reader."""
    if not write.HasField("direct"):
        lanes_from(write.lanes)
    elif not 0 < write.direct.port < 1 << 16 or len(write.direct.token) != TOKEN_BYTES:
        raise malformed("a wrong port or token")
    if write.receipt and not (len(write.lanes) == 1 and re.fullmatch(r"\w{1,64}", write.receipt)):
        raise malformed("a wrong receipt")


async def _paced(items: Iterable[_T], steps: Iterator[int]) -> AsyncIterator[_T]:
    for item in items:
        if not next(steps) % _STEP:
            await asyncio.sleep(0)
        yield item


def _set_bytes(bitset: int) -> bytes:
    return bitset.to_bytes((bitset.bit_length() + 7) // 8, "little")


def _set_from(data: bytes) -> int:
    return int.from_bytes(data[: limits.MAX_BLOCK_TOKENS], "little")
