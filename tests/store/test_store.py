"""The store beside a plain model of it, under seeded requests of mixed sizes and shards."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

import kvd
from tests.store.rig import KIB, Rig, model_of, numbered

POOL, LIMIT = 1024 * KIB, 512 * KIB
SIZES = [(800, 1), (16 * KIB, 1), (50 * KIB, 1), (40 * KIB, 80), (300 * KIB, 80), (400 * KIB, 1)]
MODELS = {model_of(size, layers=layers): (size, layers) for size, layers in SIZES}
SHARDS = [(0, 1), (0, 1), (0, 2), (1, 2), (0, 8), (5, 8)]
KEYS = numbered(14)


def rounded(size):
    return -(-size // 2048) * 2048


def heads_of(tp):
    return set(range(8 * tp[0] // tp[1], 8 * (tp[0] + 1) // tp[1]))


def bytes_of(model, tp):
    """A piece has up to 64 layers."""
    size, layers = MODELS[model]
    return sum(rounded(size // tp[1] * n // layers) for n in (min(layers, 64), max(layers - 64, 0)))


@dataclass(eq=False)
class Block:
    heads: set = field(default_factory=set)
    size: int = 0  # with the slots that are being written


class Trial:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rig = Rig(POOL, LIMIT / POOL)
        self.blocks = {}  # by (model, key)
        self.leases = {}  # id -> [deadline, ttl, promised bytes a block, blocks]
        self.writes, self.quarantines = [], []
        self.now = 0
        self.seen = Counter()

    def request(self):
        start, choose = self.random.randrange(len(KEYS)), self.random.choice
        return choose([*MODELS]), KEYS[start : start + choose([1, 1, 3, 9])], choose(SHARDS)

    def leased(self, *more):
        charges = Counter()
        for _, _, promise, blocks in (*self.leases.values(), *more):
            for block in blocks:
                charges[block] = max(charges[block], block.size, promise)
        return charges.total()

    def start_write(self):
        (model, keys, tp), private = self.request(), self.random.random() < 0.5
        blocks = [self.blocks.setdefault((model, key), Block()) for key in keys]
        busy = {block for write in self.writes for block in write[0]}
        if any(block in busy or heads_of(tp) <= block.heads for block in blocks):
            return
        before = self.rig.books()
        write, slots, end = self.rig.start_write(model, keys, tp, private)
        blocks = blocks[: write.count]
        for block in blocks:
            block.size += bytes_of(model, tp)
        self.writes.append((blocks, heads_of(tp), bytes_of(model, tp), private, write, slots, end))
        if not blocks:
            self.seen["refused write"] += 1
            assert self.rig.books() == before
        if not blocks or self.random.random() < 0.7:
            self.forget_evicted()
            self.end_write(-1)

    def end_write(self, index=0):
        if not self.writes:
            return
        blocks, heads, size, private, write, slots, end = self.writes.pop(index)
        if self.random.random() < 0.8:
            write.commit(slots)
            for block in blocks:
                block.heads |= heads
        else:
            if private:
                self.quarantines.append(write.quarantine())
            for block in blocks:
                block.size -= size
        end()

    def lift(self):
        if self.quarantines:
            self.quarantines.pop(0).lift()

    def lease(self):
        (model, keys, tp), ttl = self.request(), self.random.choice([1.5, 4.5, 20.5])
        kind = self.random.choice(["plain", "pending", "partial"])
        keys = keys * self.random.choice([1, 1, 2])
        blocks = [self.blocks.setdefault((model, key), Block()) for key in keys]
        count = [*(heads_of(tp) <= block.heads for block in blocks), False].index(False)
        promise = rounded(MODELS[model][0] // tp[1]) if kind == "pending" else 0
        entry = [self.now + ttl, ttl, promise, blocks if promise else blocks[:count]]
        while kind == "partial" and self.leased(entry) > LIMIT:
            self.seen["shorter lease"] += 1
            count -= 1
            entry[3].pop()
        options, before = {"ttl": ttl} | ({} if kind == "plain" else {kind: True}), self.rig.books()
        if self.leased(entry) > LIMIT:
            self.seen["refused lease"] += 1
            with pytest.raises(kvd.PoolFull):
                self.rig.lease(model, keys, tp, **options)
            assert self.rig.books() == before
        else:
            lease = self.rig.lease(model, keys, tp, **options)
            assert lease.count == count
            self.leases[lease.id] = entry

    def release_or_renew(self):
        async def renew():
            assert self.rig.leases.renew(lease_id)

        if self.leases:
            lease_id = self.random.choice([*self.leases])
            if self.random.random() < 0.5:
                self.rig.run(renew())
                self.leases[lease_id][0] = self.now + self.leases[lease_id][1]
            else:
                self.rig.leases.release(lease_id)
                del self.leases[lease_id]

    def wait(self, seconds=1):
        self.now += seconds
        self.rig.wait(seconds)
        self.leases = {key: lease for key, lease in self.leases.items() if lease[0] > self.now}

    def remove(self):
        model, keys, _ = self.request()
        gone = [k for k in keys if (model, k) in self.blocks and self.blocks[model, k].size]
        assert self.rig.remove(model, keys) == sum(bool(self.blocks[model, k].heads) for k in gone)
        for key in gone:
            del self.blocks[model, key]

    def pinned(self):
        held = [lease[3] for lease in self.leases.values()] + [write[0] for write in self.writes]
        return {block for blocks in held for block in blocks}

    def forget_evicted(self):
        """Which blocks go is the policy's choice, but none that is pinned may."""
        for (model, key), block in list(self.blocks.items()):
            if block.heads and not self.rig.lookup(model, [key], (min(block.heads), 8)):
                assert block not in self.pinned()
                del self.blocks[model, key]

    def check(self):
        assert {*self.rig.leases.live} == {*self.leases}
        assert self.rig.leases.leased_bytes == self.leased() <= LIMIT
        usage = self.rig.store.usage()
        assert sum(usage[1:]) == POOL and min(usage) >= 0
        sizes = [block.size for block in self.pinned() | {*self.blocks.values()}]
        assert usage.stored + usage.reserved == sum(sizes)

    def step(self):
        steps = [self.start_write, self.lease, self.end_write, self.wait, self.release_or_renew]
        (step,) = self.random.choices([*steps, self.lift, self.remove], [12, 7, 2, 1, 1, 1, 1])
        evictions = self.rig.store.evictions
        step()
        if self.rig.store.evictions > evictions:
            self.forget_evicted()
        self.check()


@pytest.mark.parametrize("seed", range(4))
def test_leased_bytes_are_the_pinned_ones_and_a_refusal_changes_nothing(seed):
    trial = Trial(seed)
    for steps in range(15000):  # the walk follows the policy's victims, so it may need more
        if steps >= 1500 and len(trial.seen) == 3:
            break
        trial.step()
    assert len(trial.seen) == 3 and trial.rig.leases.expired and trial.rig.store.evictions
    while trial.writes or trial.quarantines:
        trial.end_write()
        trial.lift()
    # The smallest blocks drive out all that can go. What they leave was really pinned.
    fitted = trial.rig.put(model_of(2 * KIB, "flood"), numbered(POOL // 2048))
    assert POOL - fitted * 2048 == sum(block.size for block in trial.pinned())
    trial.wait(21)
    assert trial.rig.put(model_of(POOL), [b"all"]) == 1 and not trial.rig.leases.leased_bytes
