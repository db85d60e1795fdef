"""A power cut after each write and sync: the disk starts, and keeps every promise that it made.

POWER_CUT_SEEDS=50 adds that many random histories.
"""

import os
import random
from contextlib import asynccontextmanager
from typing import NamedTuple

import numpy as np
import pytest

from tests.disk.node import MIB, Prompt, in_loop, running, until
from tests.disk.power_cuts import Recording, files_in, restore


class Step(NamedTuple):
    """A call, the events that it spans, and what holds once it has returned."""

    name: str
    start: int
    end: int
    confirmed: frozenset  # of (prompt, position)
    removed: frozenset


class History:
    """Drives a node, and notes what it promises."""

    def __init__(self, recording, prompts=(), confirmed=(), removed=()):
        self.recording, self.prompts, self.node = recording, list(prompts), None
        self.steps = [Step("before", 0, 0, frozenset(confirmed), frozenset(removed))]

    async def save(self, prompt, tp=1):
        async with self._step(f"save {prompt}") as (confirmed, removed):
            self.prompts.append(prompt)
            await self.node.save(prompt, tp)
            assert len(self.node.on_disk(prompt)) == prompt.count
            confirmed.update(self._on_disk() - removed)

    async def write_behind(self, prompt):
        """Without a flush, so nothing is promised."""
        async with self._step(f"put {prompt}"):
            self.prompts.append(prompt)
            await self.node.put(prompt)
            await until(lambda: len(self.node.on_disk(prompt)) == prompt.count, "the write")

    async def remove(self, prompt, start=0):
        async with self._step(f"remove {prompt}") as (_, removed):
            await self.node.remove(prompt, start)
            removed.update((prompt, n) for n in range(start, prompt.count))

    async def clear(self, name=None):
        async with self._step(f"clear {name}") as (_, removed):
            await self.node.clear(name)
            prompts = [prompt for prompt in self.prompts if name in (None, prompt.model.name)]
            removed.update((prompt, n) for prompt in prompts for n in range(prompt.count))

    def promises(self, events):
        """The call that a cut after so many events interrupts, what must be there, and what not."""
        done = sum(step.end <= events for step in self.steps)
        last, following = self.steps[done - 1], self.steps[min(done, len(self.steps) - 1)]
        # What a call evicts or removes may go as soon as it writes anything.
        begun = following if following.start < events else last
        return following.name, last.confirmed & begun.confirmed, last.removed

    @asynccontextmanager
    async def _step(self, name):
        start, last = len(self.recording.events), self.steps[-1]
        confirmed, removed = set(last.confirmed), set(last.removed)
        yield confirmed, removed
        confirmed = frozenset(confirmed & self._on_disk() - removed)
        self.steps.append(
            Step(name, start, len(self.recording.events), confirmed, frozenset(removed))
        )
        await self.node.store.clear(None)  # or a flush would write evicted blocks again

    def _on_disk(self):
        return {(prompt, n) for prompt in self.prompts for n in self.node.on_disk(prompt)}


async def served(node, prompts):
    """Each (prompt, position) that a pull gives, also from the middle of a prompt."""
    found = set()
    for prompt in {prompt.keys.tobytes(): prompt for prompt in prompts}.values():
        versions = [other for other in prompts if np.array_equal(other.keys, prompt.keys)]
        end = 0
        for start in node.on_disk(prompt):
            if start >= end:
                blocks = await node.pull(prompt, start)
                end = start + len(blocks)
                for n, block in enumerate(blocks, start):
                    right = {(one, n) for one in versions if np.array_equal(one.data[n], block)}
                    assert right, f"wrong bytes in block {n} of {prompt}"
                    found |= right
    return found


async def record(root, drives, calls, *known):
    with pytest.MonkeyPatch.context() as patch:
        history = History(Recording(patch, root), *known)
        async with running([root / name for name in drives]) as history.node:
            await calls(history)
    written = {name: data for name, data in files_in(root).items() if data}
    assert history.recording.after_all() == written, "a write went past the recording"
    return history


async def replay(root, drives, history, rng):
    """Start on all that a cut can leave. Returns the different sets of blocks that were served."""
    outcomes = {}
    with pytest.MonkeyPatch.context() as patch:
        for name in "fsync", "fdatasync":
            patch.setattr(os, name, lambda fd: None)
        for events, how, files in history.recording.cuts(rng):
            if (image := tuple(sorted(files.items()))) not in outcomes:
                restore(root, files)
                async with running([root / name for name in drives]) as node:
                    assert not node.problems
                    outcomes[image] = await served(node, history.prompts)
            call, confirmed, removed = history.promises(events)
            where = f"after {events} events, in `{call}`, with {how}"
            assert not confirmed - outcomes[image], f"confirmed blocks are lost {where}"
            assert not removed & outcomes[image], f"removed blocks are back {where}"
    return set(map(frozenset, outcomes.values()))


async def every_call(history):
    small, other = Prompt("small", 5, kib=2), Prompt("other", 2, model="other")
    await history.save(small)
    await history.save(other, tp=2)
    await history.remove(small, 3)
    await history.write_behind(unconfirmed := Prompt("unconfirmed", 2))
    await history.remove(unconfirmed)
    await history.save(Prompt("unconfirmed", 2, version=1))
    await history.clear(other.model.name)
    await history.save(Prompt("other", 2, model="other", version=1))
    await history.clear()
    await history.save(Prompt("last", 2))


async def evictions(history):
    prompts = [Prompt(f"large{n}", 3, kib=128) for n in range(4)]
    for prompt in prompts[:3]:
        await history.save(prompt)
    await history.write_behind(prompts[3])
    assert history.node.disk.stats().evicted_blocks
    for prompt in prompts[:3]:  # an evicted block must not come back either
        await history.remove(prompt)


@pytest.mark.parametrize(("calls", "drives"), [(every_call, "ab"), (evictions, "a")])
@in_loop
async def test_a_cut_at_any_instant(tmp_path, calls, drives):
    history = await record(tmp_path, drives, calls)
    assert len(await replay(tmp_path, drives, history, random.Random(0))) >= 5


@pytest.mark.parametrize("seed", range(1 + int(os.environ.get("POWER_CUT_SEEDS", 0))))
@in_loop
async def test_a_second_cut_during_the_recovery_or_after_it(tmp_path, seed):
    rng = random.Random(seed)
    drives = "abc"[: 1 + seed % 3]

    async def random_calls(history):
        for _ in range(12 if seed else 3):
            kib, tp = rng.choice([2, 8, 128, 128]), rng.choice([1, 2])
            new = Prompt(f"p{len(history.prompts)}", rng.randint(1, 3), kib)
            (call,) = rng.choices(["save", "put", "remove", "clear"], [6, 2, 3, 1])
            if call == "save" or not history.prompts:
                await history.save(new, tp)
            elif call == "put":
                await history.write_behind(new)
            elif call == "remove":
                await history.remove(old := rng.choice(history.prompts), rng.randrange(old.count))
            else:
                await history.clear(rng.choice([None, rng.choice(history.prompts).model.name]))

    first = await record(tmp_path, drives, random_calls)
    cuts = list(first.recording.cuts(rng))
    events, _, files = rng.choice(cuts[len(cuts) // 3 :])
    restore(tmp_path, files)
    _, confirmed, removed = first.promises(events)
    second = await record(tmp_path, drives, random_calls, first.prompts, confirmed, removed)
    await replay(tmp_path, drives, second, rng)


@in_loop
async def test_a_cut_while_the_files_shrink_leaves_no_record_past_the_headers_mark(tmp_path):
    """Such a record would be unseen by removals, and come back when the files grow again."""
    filler, last = Prompt("filler", 260, kib=4), Prompt("last", 2)
    async with running([tmp_path], 2 * MIB) as node:
        await node.save(filler)
        await node.save(last)
        await node.remove(filler)
    with pytest.MonkeyPatch.context() as patch:
        recording = Recording(patch, tmp_path)
        async with running([tmp_path]):
            pass
    with pytest.MonkeyPatch.context() as patch:
        Recording(patch, tmp_path)  # which spares the syncs
        for files in {tuple(files.items()) for *_, files in recording.cuts(random.Random(0))}:
            restore(tmp_path, dict(files))
            async with running([tmp_path], 2 * MIB) as node:
                assert await node.restores(last) == 2
                await node.remove(last)
                await node.save(Prompt("new", 1))
            async with running([tmp_path], 2 * MIB) as node:
                assert not node.on_disk(last)
