"""A source that is no node: arrays in memory, which it cuts with NumPy as the manual says."""

import asyncio
import ctypes

import numpy as np

from kvd.fetch.inventory import Holding, Inventory
from kvd.fetch.source import Source
from kvd.geometry.piece import Frame, Piece
from kvd.geometry.region import Region

AXES = {"HND": (0, 3, 1, 2, 4), "NHD": (0, 1, 2, 3, 4)}


def members(bitset):
    return [n for n in range(bitset.bit_length()) if bitset >> n & 1]


class MemorySource(Source):
    """Has `heads` of the `blocks` of `kv`, which is [layer, plane, token, head, dim]."""

    def __init__(self, name, kv, blocks, heads=None, order="HND"):
        self.name, self.blocks, self.order = name, list(blocks), order
        self.kv, self.heads = kv.numpy(), heads or range(kv.shape[3])
        self.damaged = set()
        self.written = 0  # bytes
        self.error = None  # for `fill` to raise
        self.filling, self.may_fill, self.fenced = (asyncio.Event() for _ in range(3))
        self.may_fill.set()

    async def offer(self, query, report):
        (space,) = query.spaces
        whole, size = space.whole, space.block_tokens
        region = Region(whole.layers, sum(1 << head for head in self.heads), whole.tokens)
        frame = Frame(space, region, self.order)
        holdings, kinds = [Holding()], np.zeros(len(query.keys), np.uint32)
        for block in self.blocks:
            kinds[block] = len(holdings)
            length = min(size, self.kv.shape[2] - block * size)
            holdings.append(Holding((Piece(frame, whole.layers, length),)))
        report({space: Inventory(holdings, kinds)})
        await asyncio.Future()

    async def fill(self, copies):
        self.filling.set()
        await self.may_fill.wait()
        if self.error:
            raise self.error
        lost = []
        for copy in copies:
            for block, address in zip(copy.positions, copy.addresses, strict=True):
                data = self._slot(copy.frame, block)
                if block in self.damaged:
                    data = bytes(len(data))
                    lost.append(block)
                ctypes.memmove(int(address), data, len(data))
            self.written += copy.size
        return lost

    async def fence(self):
        await self.fenced.wait()

    def _slot(self, frame, block):
        layers, heads, tokens = map(members, frame.region)
        assert block in self.blocks and set(heads) <= set(self.heads)
        tokens = [block * frame.space.block_tokens + token for token in tokens]
        part = self.kv[layers].take(tokens, axis=2, mode="clip")[:, :, :, heads]
        return part.transpose(AXES[frame.order]).tobytes()
