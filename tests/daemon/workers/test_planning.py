import asyncio
import threading

import numpy as np
import pytest

import kvd
from kvd.copy.cpu.mover import CpuMover
from kvd.daemon.rpc.inline import InlineBlocks
from kvd.daemon.workers.transfers import Transfers
from kvd.geometry import plan
from kvd.protocol import wire
from kvd.store import Pool, Store, Writers, pack_keys
from kvd.v1 import kvd_pb2 as pb


@pytest.mark.parametrize(("layers", "tokens"), [(600, 2), (1, 4096)])
def test_intricate_plans_are_not_made_on_the_event_loop(monkeypatch, layers, tokens):
    threads, new_plan = set(), plan._new_plan

    def noted(*arguments, **keywords):
        threads.add(threading.current_thread())
        return new_plan(*arguments, **keywords)

    monkeypatch.setattr(plan, "_new_plan", noted)
    shape = {"layers": layers, "kv_heads": 1, "head_dim": 1, "dtype": "int32", "planes": 1}
    model = wire.model_message(kvd.Model("m", block_tokens=tokens, **shape))
    data = np.arange(2 * layers * tokens, dtype=np.int32).reshape(2, layers, tokens)

    async def put_and_get():
        store, mover, keys = Store(Pool(1 << 20)), CpuMover(1), pack_keys([b"a", b"b"])
        transfers = Transfers(store, Writers(store), "auto")
        await InlineBlocks(pb.Inline(model=model), keys, transfers, mover).put(data.tobytes())
        backwards = pb.Inline(model=model, shard=pb.Shard(layers=range(layers)[::-1]))
        return await InlineBlocks(backwards, keys, transfers, mover).get()

    reply = pb.GetReply.FromString(bytes(asyncio.run(put_and_get())))
    assert reply.data == data[:, ::-1].tobytes()
    assert threads and threading.current_thread() not in threads
