"""The stream of events: a listener can keep a true copy of the store, however slow it is."""

import os
import random
from collections import Counter

import pytest

from kvd.store import EventKind, EventsLost, PoolHeader
from tests.store.rig import KIB, MIB, Rig, model_of, numbered

STORED, EVICTED, REMOVED, CLEARED = EventKind
RING = 256


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """A short ring, reads and scans of several steps, and a catalog of about ten models."""
    monkeypatch.setattr("kvd.store.index.tables.RING_EVENTS", RING)
    monkeypatch.setattr("kvd.store.events._READ_EVENTS", 16)
    monkeypatch.setattr("kvd.store.index.catalog._CAPACITY", 4 * KIB)


def events_of(batches):
    """(model's name, key, kind, whole) for each event."""
    return [
        (batch.space.model_name, key[:4].tobytes()[: key[4]], kind, whole)
        for batch in batches
        for key, kind, whole in zip(batch.keys, batch.kinds, batch.whole(), strict=True)
    ]


def drained(listener):
    events = []
    while listener.unread:
        events += events_of(listener.read())
    return events


class Replica:
    """Whether each block is whole, from events alone."""

    def __init__(self, store, seen):
        self.blocks, self.seen, self.woken = {}, seen, True
        self.listener = store.listen(lambda: setattr(self, "woken", True))
        self.listener.scan()

    def read(self):
        try:
            events = events_of(self.listener.read())
        except EventsLost:
            self.seen["lost"] += 1
            self.blocks.clear()
            self.listener.scan()
            return
        for name, key, kind, whole in events:
            self.seen[EventKind(kind)] += 1
            if kind == STORED:
                self.blocks[name, key] = whole
            else:
                self.blocks.pop((name, key), None)

    def catch_up(self):
        """Only a wake-up makes it read, so one that is missing shows."""
        while self.woken and self.listener.unread:
            self.read()
        self.woken = False
        return self.blocks


class Traffic:
    """Puts and pulls of half and whole blocks, some of which stay in flight or fail."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.models = [model_of(4 * KIB * (1 + n % 3), f"model-{n}") for n in range(16)]
        self.keys = numbered(16)
        self.writes = {}  # by model

    def step(self, rig):
        rng, roll = self.random, self.random.random()
        model, keys = rng.choice(self.models), rng.sample(self.keys, rng.choice([1, 4, 12]))
        if roll < 0.08:
            rig.remove(model, keys)
        elif roll < 0.1:
            rig.run(rig.store.clear(model.name if rng.random() < 0.9 else None))
        elif roll < 0.13:
            rig.lease(model, keys[:2], ttl=1, pending=True)
        else:
            self.end_write(model)
            tp = rng.choice([(0, 1), (0, 2), (1, 2)])
            self.writes[model] = rig.start_write(model, keys, tp, private=rng.random() < 0.5)
            while len(self.writes) > rng.choice([0, 0, 2]):
                self.end_write(next(iter(self.writes)))
        rig.wait(0.5)

    def end_write(self, model):
        if model in self.writes:
            write, slots, end = self.writes.pop(model)
            if self.random.random() < 0.9:
                write.commit(slots)
            end()

    def contents(self, rig):
        """What lookups find, one key and one half at a time."""
        halves = {
            (model.name, key): [rig.lookup(model, [key], (rank, 2)) for rank in (0, 1)]
            for model in self.models
            for key in self.keys
        }
        return {block: all(found) for block, found in halves.items() if any(found)}


# The smaller pool evicts for memory, and the larger for places in the catalog.
@pytest.mark.parametrize("size", [512 * KIB, 16 * MIB])
@pytest.mark.parametrize("seed", range(2))
def test_a_replica_that_is_fed_by_events_equals_the_store(seed, size):
    traffic, seen, fd = Traffic(seed), Counter(), os.memfd_create("pool")
    os.ftruncate(fd, PoolHeader.usual_parts(size).end)
    for life in range(2):
        rig = Rig(size, fd=fd)
        prompt, slow = Replica(rig.store, Counter()), Replica(rig.store, seen)
        assert prompt.catch_up() == traffic.contents(rig) and bool(prompt.blocks) == bool(life)
        for step in range(1, 201):
            traffic.step(rig)
            prompt.catch_up()
            if step % 100 > 70:  # it falls behind, and then scans while the traffic goes on
                slow.read()
            if step % 20 == 0:
                assert prompt.blocks == traffic.contents(rig)
            if step % 100 == 0:
                assert slow.catch_up() == prompt.blocks
        for model in [*traffic.writes]:
            traffic.end_write(model)
        assert not prompt.seen["lost"] and set(prompt.seen) == set(EventKind)
    assert seen["lost"] == 4
    os.close(fd)


def test_events_say_why_a_block_left_and_whether_it_is_whole():
    rig, model = Rig(64 * KIB), model_of(32 * KIB)
    listener = rig.store.listen(lambda: None)
    rig.put(model, [b"a"], (0, 2))
    assert drained(listener) == [("m", b"a", STORED, False)]
    rig.put(model, [b"a"], (1, 2), private=True)
    assert drained(listener) == [("m", b"a", STORED, True)]
    rig.put(model, [b"b", b"c"])
    assert drained(listener) == [
        ("m", b"a", EVICTED, False),
        ("m", b"b", STORED, True),
        ("m", b"c", STORED, True),
    ]
    rig.lease(model, [b"b"])
    rig.remove(model, [b"b", b"absent"])
    rig.run(rig.store.clear("m"))
    assert drained(listener) == [("m", b"b", REMOVED, False), ("m", b"c", CLEARED, False)]


def test_a_write_that_is_removed_in_flight_is_never_told_as_stored():
    rig, model = Rig(MIB), model_of(4 * KIB)
    listener = rig.store.listen(lambda: None)
    write, slots, end = rig.start_write(model, [b"a"])
    rig.remove(model, [b"a"])
    write.commit(slots)
    end()
    assert drained(listener) == [("m", b"a", REMOVED, False)]


def test_unread_events_keep_their_model_when_its_number_is_used_again():
    rig, names = Rig(16 * MIB), [f"model-{n % 25}" for n in range(60)]
    listener = rig.store.listen(lambda: None)
    for number, name in enumerate(names):
        rig.put(model_of(4 * KIB, name), [b"%d" % number])
    told = {}
    for name, key, kind, _ in drained(listener):
        told.setdefault((name, int(key)), []).append(kind)
    assert rig.store.evictions > 30
    assert told == {
        (name, n): [STORED]
        if rig.lookup(model_of(4 * KIB, name), [b"%d" % n])
        else [STORED, EVICTED]
        for n, name in enumerate(names)
    }


def test_a_listener_loses_nothing_until_it_is_more_than_a_ring_behind():
    rig, model = Rig(16 * MIB), model_of(2 * KIB)
    just_in_time, late = rig.store.listen(lambda: None), rig.store.listen(lambda: None)
    assert rig.put(model, numbered(RING)) == RING
    assert [key for _, key, _, _ in drained(just_in_time)] == numbered(RING)
    rig.put(model, [b"one more"])
    with pytest.raises(EventsLost):
        late.read()
    rig.put(model, [b"later"])
    assert drained(late) == [("m", b"later", STORED, True)]


def test_nothing_is_recorded_while_nobody_listens():
    rig, model, woken = Rig(MIB), model_of(2 * KIB), []
    listener = rig.store.listen(lambda: woken.append(1))
    listener.close()
    rig.put(model, numbered(600))
    assert not woken and not rig.store._index.tables.events.view("u1").any()
