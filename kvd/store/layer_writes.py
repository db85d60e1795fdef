"""A write that stays open while a worker adds layers to pieces that it has begun."""

import numpy as np

from kvd.geometry.piece import Frame
from kvd.geometry.region import Region
from kvd.store.eviction import Use
from kvd.store.index import blocks
from kvd.store.store import Store
from kvd.store.writes import Writers


class LayerWrite:
    """It pins the blocks and keeps the policy's books once, where a put for each layer would again.

    Between a `commit` and the next `claim` it is nobody's rival. Others may wait for its pins, so
    close it soon.
    """

    def __init__(
        self, store: Store, writers: Writers, frame: Frame, rows: np.ndarray, extents: np.ndarray
    ) -> None:
        self.frame = frame
        self.addresses = store.addresses(extents)
        self._index, self._events, self._writers = store._index, store._events, writers
        self._rows, self._extents = rows, extents
        self._write = writers.start(store.hold(frame.space, rows), ())
        self._write.copying = True
        store.use(rows, Use.PUT)

    @classmethod
    def open(
        cls, store: Store, writers: Writers, frame: Frame, keys: np.ndarray
    ) -> "LayerWrite | None":
        """None unless the blocks look alike, and have a full-length piece of this frame."""
        rows = store.find(frame.space, keys)
        run, *others = store.survey(rows)
        for index, piece in enumerate(() if others else run.shape):
            if piece.frame == frame and piece.length == frame.space.block_tokens:
                return cls(store, writers, frame, rows, run.extents[:, index].copy())
        return None

    def claim(self, region: Region, word: np.uint64) -> bool:
        """Take the right to write these layers. False if they need a put of their own."""
        tables, write = self._index.tables, self._write
        if (
            self._index.shares.are_recalled()
            or not blocks.lack_layers(tables.names, tables.extents, self._rows, self._extents, word)
            or self._writers.rival(write.hold, (region,), False)
        ):
            return False
        write.regions = (region,)
        return True

    def commit(self, word: np.uint64) -> None:
        """Let readers see the claimed layers, whose bytes are now there."""
        blocks.commit(self._index.tables, self._rows, self._extents, word)
        write = self._write
        write.regions, write.hold.has_grown = (), True
        # Whoever waits looks again.
        write.ended.set()
        write.ended.clear()
        self._events.announce()

    def is_whole(self) -> bool:
        filled = int(self._index.tables.extents["filled"][self._extents[0]])
        return filled.bit_count() == self.frame.region.layers.bit_count()

    def close(self) -> None:
        self._writers.finish(self._write)
        self._write.hold.release()
