"""Loads the daemon's loops before the socket appears, so that no request waits for a compiler.

A wheel carries what this and the disk's warm-up call, for just these kinds of arguments.
"""

import numpy as np

from kvd.copy.cpu.mover import CpuMover
from kvd.copy.cuda.copy_list import NO_EDGES, copy_list
from kvd.daemon.wire_fields import lift, numbers_in
from kvd.geometry.model import Model, space_of
from kvd.geometry.piece import frames_of
from kvd.geometry.plan import COLUMNS, Move, Plan
from kvd.geometry.shard import wants_of
from kvd.store import LayerWrite, Leases, Pool, Store, Writers, pack_keys, pack_keys_at, shrink
from kvd.system import turns


async def warm_up() -> None:
    """Call every loop but the disk's."""
    await _warm_up_store()
    data = np.frombuffer(b"k", np.uint8)
    lift(data, 1, 1)
    numbers_in(data, 1)
    await turns.in_turns(pack_keys_at(data, np.array([[0, 1]], np.int32)))
    CpuMover(threads=0)
    nothing = np.zeros((1, COLUMNS), np.int64)
    copy_list(Move(Plan(nothing, 0), nothing[0], nothing), NO_EDGES, NO_EDGES)


async def _warm_up_store() -> None:
    """Take one block through its whole life, in a store of its own."""
    store = Store(Pool(1 << 20))
    model = Model("warm-up", block_tokens=1, layers=1, kv_heads=1, head_dim=1, dtype="uint8")
    space, keys = space_of(model, None), pack_keys([b"key"])
    (frame,) = frames_of(space, space.whole, "HND", None)
    async with Writers(store).write(space, keys, [space.whole]) as write:
        write.commit(await write.reserve(0, 1, [(frame, space.whole.layers)], 1, private=True))
    if layers := LayerWrite.open(store, Writers(store), frame, keys):
        layers.claim(space.whole, np.uint64(1))
        layers.close()
    leases = Leases(store, store.pool.capacity)
    leases.release((await leases.grant(model, wants_of(model, ()), keys)).id)
    store.expect([space], keys, 0)
    store.admitted(space, keys)
    store.hold(space, np.zeros(1, np.int64)).release()
    store.blocks_in(np.zeros(1, np.int64))
    store.parent_keys(np.zeros(1, np.int64))
    store.retained.count(space, keys, 1)
    store.mark_retained(space, keys)
    await store.clear(None)
    shrink(store.pool, 0, {}, lambda *_: None)
