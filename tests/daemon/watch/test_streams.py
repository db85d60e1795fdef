"""Streams over a store in this process, where a test decides when a reader takes its next reply."""

import asyncio
import random

import pytest

from kvd.daemon.watch import calls, follower, journal
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb
from tests.store.rig import KIB, MIB, Rig, model_of, numbered

MODEL, OTHER = model_of(4 * KIB), model_of(4 * KIB, "other")


class Reader:
    """Keeps the keys that it is told of, and fails if one is told twice."""

    def __init__(self, rig, served, cursor=b""):
        self._rig, self._turns = rig, asyncio.Semaphore(0)
        self.keys, self.marks, self.cursor = set(), [], cursor
        request = pb.WatchRequest(model=wire.model_message(MODEL), cursor=cursor)
        self._task = rig._loop.create_task(served.watch(request, self._write))

    async def _write(self, reply):
        await self._turns.acquire()
        for event in reply.events:
            self.cursor, size = event.cursor, event.key_size or 1
            keys = [event.keys[at : at + size] for at in range(0, len(event.keys), size)]
            for key in keys:
                assert (key in self.keys) == (event.kind == event.REMOVED)
                self.keys ^= {key}
            if not keys:
                self.marks.append(pb.Event.Kind.Name(event.kind))
            if event.kind == event.LOST:
                self.keys.clear()

    def read(self, replies):
        for _ in range(replies):
            if self._turns.locked():
                self._turns.release()
            self._rig.wait(0.04)
        assert not self._task.done(), self._task.exception()

    def close(self):
        self._task.cancel()
        self._rig.wait(0)


def serve(rig):
    async def start():
        return calls.WatchCalls({"pool": rig.store})

    return rig.run(start())


def whole(rig, keys):
    return {key for key in keys if rig.lookup(MODEL, [key])}


@pytest.mark.parametrize("seed", range(4))
def test_a_snapshot_and_its_changes_add_up_while_rows_change_hands(monkeypatch, seed):
    for module in (calls, follower):
        monkeypatch.setattr(module, "STEP_ROWS", 4)
    rig, rng, keys = Rig(256 * KIB), random.Random(seed), numbered(60)
    served, readers = serve(rig), []
    for step in range(300):
        model, some = rng.choice([MODEL, OTHER]), rng.sample(keys, rng.randint(1, 12))
        if rng.random() < 0.2:
            rig.remove(model, some)
        else:
            rig.put(model, some, rng.choice([(0, 1), (0, 2), (1, 2)]))
        if step % 60 == 30:
            readers.append(Reader(rig, served))
        if readers and rng.random() < 0.5:
            rng.choice(readers).read(2)
    for reader in readers:
        reader.read(60)
        assert (reader.marks, reader.keys) == (["SYNCED"], whole(rig, keys))
        reader.close()


@pytest.mark.parametrize("replies", [0, 20], ids=["in its snapshot", "later"])
@pytest.mark.parametrize("bound", [("_CAPACITY", 200), ("_MOST_CHANGES", 8)], ids=lambda b: b[0])
def test_a_reader_that_falls_behind_starts_anew_and_the_others_do_not(monkeypatch, replies, bound):
    monkeypatch.setattr(journal, *bound)
    rig, keys = Rig(256 * KIB), numbered(300, 100)
    rig.put(MODEL, keys[:20])
    served = serve(rig)
    slow, quick = Reader(rig, served), Reader(rig, served)
    slow.read(replies)
    for start in range(20, 300, 20):
        quick.read(10)
        rig.put(MODEL, keys[start : start + 20])
    assert sum(len(change.rows) for change in served._journal._changes.values()) <= 200
    for reader, marks in ((slow, ["SYNCED", "LOST", "SYNCED"]), (quick, ["SYNCED"])):
        reader.read(20)
        assert (reader.marks, reader.keys) == (marks, whole(rig, keys))
        reader.close()


def test_a_put_that_overruns_the_stores_ring_makes_readers_start_anew():
    rig, keys = Rig(600 * MIB), numbered(140_000)
    reader = Reader(rig, serve(rig))
    reader.read(5)
    rig.put(MODEL, keys)
    reader.read(100)
    assert (reader.marks, reader.keys) == (["SYNCED", "LOST", "SYNCED"], set(keys))
    # A clear is as large, but comes in steps.
    rig.run(rig.store.clear(None))
    reader.read(100)
    assert (len(reader.marks), reader.keys) == (3, set())
    reader.close()


def test_the_journal_waits_a_while_for_its_last_reader_and_then_costs_nothing():
    rig, keys = Rig(256 * KIB), numbered(4)
    served, cursor = serve(rig), b""

    def visit(key, absence):
        """What a reader that comes back is told, of a put while it was away."""
        nonlocal cursor
        rig.wait(absence)
        rig.put(MODEL, [key])
        reader = Reader(rig, served, cursor)
        reader.read(20)
        rig.wait(1000)
        reader.close()
        cursor = reader.cursor
        return reader.marks, reader.keys

    assert visit(keys[0], 0) == (["SYNCED"], {keys[0]})
    assert visit(keys[1], 290) == (["SYNCED"], {keys[1]})
    assert visit(keys[2], 290) == (["SYNCED"], {keys[2]})
    rig.wait(310)
    assert not (served._journal._changes or rig.store._events._listeners)
    assert visit(keys[3], 0) == (["LOST", "SYNCED"], set(keys))


def test_snapshots_take_turns(monkeypatch):
    rig, steps = Rig(256 * KIB), []
    served = serve(rig)
    monkeypatch.setattr(follower.Follower, "told", lambda *_: steps.append(1) or [])
    readers = [Reader(rig, served) for _ in range(8)]

    async def steps_in_each_turn():
        while (before := len(steps)) < len(readers):
            await asyncio.sleep(0)
            assert len(steps) - before <= 1

    rig.run(steps_in_each_turn())
    for reader in readers:
        reader.close()
