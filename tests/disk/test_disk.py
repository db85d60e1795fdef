"""What the disk keeps, and for how long."""

import asyncio
import random
import time

import numpy as np
import pytest

import kvd
from kvd.disk import DriveFailed
from kvd.fetch.pull import Pull
from kvd.geometry.shard import wants_of
from kvd.store import EventKind, Use
from tests.disk.faults import Faults
from tests.disk.node import MIB, Prompt, in_loop, running, until


class Mirror:
    """The blocks that the disk's events say it has."""

    def __init__(self, disk):
        self._listener = disk.listen(lambda: None)
        self._rows = {}
        self._take(disk.blocks_in(np.arange(disk.used_rows)))

    def names(self):
        while self._listener.unread:
            self._take(self._listener.read())
        return set(self._rows.values())

    def _take(self, batches):
        for batch in batches:
            for kind, row, key in zip(batch.kinds, batch.rows.tolist(), batch.keys, strict=True):
                if kind == EventKind.STORED:
                    self._rows[row] = batch.space, key.tobytes()
                else:
                    assert self._rows.pop(row) == (batch.space, key.tobytes())


@pytest.fixture
def clock(monkeypatch):
    """The Unix time, which stands still unless a test moves it."""
    now = [time.time()]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


@pytest.mark.parametrize("seed", range(2))
@in_loop
async def test_random_traffic_over_restarts_with_other_sizes_and_drives(tmp_path, seed):
    rng, live = random.Random(seed), {}
    for _ in range(3):
        paths = [tmp_path / name for name in rng.sample("abc", rng.randint(2, 3))]
        size = rng.choice([1, 2]) * MIB
        async with running(paths, size) as node:
            mirror = Mirror(node.disk)
            for _ in range(16):
                number = rng.randrange(16)
                if rng.random() < 0.2 and (old := live.get(number)):
                    await (node.remove(old) if number % 4 else node.clear(old.model.name))
                    assert not node.on_disk(old)
                    old = live.pop(number)
                if number not in live:
                    kib, version = [4, 12, 64, 192][number % 4], rng.random()
                    live[number] = Prompt(f"p{number}", 2 + number % 3, kib, version=version)
                await node.store.clear(None)
                await node.save(live[number], tp=rng.choice([1, 2]))
                assert await node.restores(live[number]) == live[number].count

                await node.disk.flush(60)
                kept = {prompt: node.on_disk(prompt) for prompt in live.values()}
                assert all(found == list(range(len(found))) for found in kept.values())
                names = {(p.space, p.keys[n].tobytes()) for p, found in kept.items() for n in found}
                assert mirror.names() == names
                stats, stored = node.disk.stats(), node.disk.stored().values()
                assert stats.blocks == sum(count for count, _ in stored) == len(names)
                assert sum(d.used for d in stats.drives) == sum(used for _, used in stored)
                assert not stats.corrupt_blocks
            for prompt in live.values():
                assert len(node.on_disk(prompt)) == await node.restores(prompt)
        for path in paths:
            assert sum(file.stat().st_blocks * 512 for file in path.iterdir()) <= size


@in_loop
async def test_a_removal_in_the_middle_takes_the_rest_of_the_chain(tmp_path):
    prompt = Prompt("p", 6)
    async with running([tmp_path]) as node:
        await node.save(prompt)
        await node.store.clear(None)
        assert await node.disk.remove([prompt.space], prompt.keys[2:3]) == 1
        await until(lambda: node.on_disk(prompt) == [0, 1])


@pytest.mark.parametrize("clear", [False, True])
@in_loop
async def test_a_long_removal_drops_all_its_blocks_itself_and_for_good(tmp_path, clear):
    doomed, other = Prompt("a", 3000, kib=1), Prompt("b", 700, kib=1, model="other")
    async with running([tmp_path], 16 * MIB, pool=16 * MIB) as node:
        await asyncio.gather(node.save(doomed), node.save(other))
        await node.store.clear(None)
        keys = np.roll(doomed.keys[::-1], 1, axis=0)  # the first makes orphans of the rest
        disk = node.disk
        work = disk.clear(doomed.model.name) if clear else disk.remove([doomed.space], keys)
        removal = asyncio.create_task(work)
        while not removal.done():
            await disk._upkeep.drop_orphans()
            await asyncio.sleep(0)
        assert (removal.result(), disk.stats().evicted_blocks) == (3000, 0)
    async with running([tmp_path], 16 * MIB, pool=16 * MIB) as node:
        assert (node.on_disk(doomed), await node.restores(other)) == ([], 700)


@in_loop
async def test_a_flush_and_a_clear_reach_each_of_many_models_whose_blocks_lie_mixed(tmp_path):
    prompts = [Prompt(f"p{n}", 1 + n % 3, kib=1, model=f"m{n % 20}") for n in range(60)]
    async with running([tmp_path], 2 * MIB) as node:
        for prompt in prompts:
            await node.put(prompt)
        assert await node.disk.flush(60) == 0
        assert all(len(node.on_disk(prompt)) == prompt.count for prompt in prompts)
        name = prompts[7].model.name
        assert (await node.store.clear(name), await node.disk.clear(name)) == (6, 6)
        assert (await node.store.clear(None), await node.disk.clear(None)) == (114, 114)
        assert not node.store.stored() and not node.disk.stored()


@in_loop
async def test_the_steps_of_two_long_requests_do_not_pile_up(tmp_path):
    prompt = Prompt("a", 1024, kib=1)
    async with running([tmp_path], 8 * MIB, pool=8 * MIB) as node:
        await node.save(prompt)
        rows = node.store.find(prompt.space, prompt.keys)

        async def request():
            for _ in range(20):
                node.store.use(rows, Use.LOOKUP)
                assert len(node.disk._backlog._uses) <= 4
                await asyncio.sleep(0)

        await asyncio.gather(request(), request())


@in_loop
async def test_a_chain_longer_than_the_disk_keeps_its_head(tmp_path):
    long, later = Prompt("long", 24, kib=64), Prompt("later", 4, kib=64)
    async with running([tmp_path]) as node:
        await node.put(long)
        fit = node.disk.capacity // (64 << 10)
        assert await node.disk.flush(60) == 24 - fit
        assert await node.restores(long) == fit
        await node.store.clear(None)
        await node.save(later)
        assert await node.restores(later) == 4 and 0 < await node.restores(long) <= fit - 4


@in_loop
async def test_a_large_block_finds_room_among_small_ones_that_are_in_use(tmp_path):
    small, large = [Prompt(f"s{n}", 1, kib=16) for n in range(56)], Prompt("large", 1, kib=256)
    async with running([tmp_path]) as node:
        for prompt in small:
            await node.put(prompt)
        assert await node.disk.flush(60) == 0
        for prompt in small[::2]:
            await node.remove(prompt)
        await node.store.clear(None)
        await node.save(large)
        assert await node.restores(large) == 1
        assert sum([await node.restores(prompt) for prompt in small]) >= 28 - 9


@in_loop
async def test_a_smaller_size_moves_the_blocks_that_lie_past_its_end(tmp_path):
    first, last = Prompt("first", 24, kib=64), Prompt("last", 5, kib=128)
    async with running([tmp_path], 4 * MIB, 4 * MIB) as node:
        await node.save(first)
        await node.save(last)
        await node.remove(first, 2)
    for size in MIB, MIB, 3 * MIB:
        async with running([tmp_path], size) as node:
            assert [await node.restores(prompt) for prompt in (first, last)] == [2, 5]
            assert not node.disk.stats().corrupt_blocks
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= size


@pytest.mark.parametrize("model", "abcd")  # the order of the moves follows from the shapes
@in_loop
async def test_a_move_spares_the_block_that_lies_across_the_new_end(tmp_path, model):
    gap, filler = Prompt("gap", 1, kib=100), Prompt("filler", 12, kib=64)
    across, past = Prompt("across", 1, 100, model), Prompt("past", 1, 112, model)
    async with running([tmp_path], 2 * MIB) as node:
        for prompt in gap, filler, across, past:
            await node.save(prompt)
        await node.remove(gap)
        await node.remove(filler, 11)
    async with running([tmp_path], MIB) as node:
        assert [await node.restores(prompt) for prompt in (filler, across)] == [11, 1]
        assert not node.disk.stats().corrupt_blocks


@in_loop
async def test_a_key_that_is_removed_and_put_again_never_gives_the_old_bytes(tmp_path):
    """Several users at once, so that removals meet writes, evictions and commits in flight."""
    paths, last = [tmp_path / "a", tmp_path / "b"], {}

    async def user(node, name):
        rng = random.Random(name)
        for version in range(12):
            if name in last:
                await node.remove(last[name])
            last[name] = prompt = Prompt(name, 3, rng.choice([64, 128]), name, version)
            for _ in range(2):
                await node.put(prompt, rng.choice([1, 2]))
                await rng.choice([asyncio.sleep, node.disk.flush])(rng.random() / 100)
                await node.store.remove([prompt.space], prompt.keys)
                data = await node.pull(prompt)
                assert np.array_equal(data, prompt.data[: len(data)])

    async with running(paths, pool=8 * MIB) as node:
        await asyncio.gather(*(user(node, name) for name in "abcdef"))
        await node.store.clear(None)
        await node.save(last["a"])
        assert not node.disk.stats().corrupt_blocks
    async with running(paths) as node:
        assert sum([await node.restores(prompt) for prompt in last.values()])
        assert not node.disk.stats().corrupt_blocks


@in_loop
async def test_a_drive_that_was_left_out_keeps_its_blocks_unless_it_missed_a_removal(tmp_path):
    both, prompt = [tmp_path / "a", tmp_path / "b"], Prompt("p", 3)
    async with running(both[1:]) as node:
        await node.save(prompt)
    for removes in False, True:
        async with running(both) as node:
            assert await node.restores(prompt) == 3
        async with running(both[:1]) as node:
            if removes:
                await node.remove(prompt)
    for _ in range(2):
        async with running(both) as node:
            assert await node.restores(prompt) == 0
    async with running(both[1:]) as node:
        await node.save(prompt)
    async with running(both) as node:
        assert await node.restores(prompt) == 3


@in_loop
async def test_a_drive_that_no_other_has_met_cannot_bring_back_what_was_cleared(tmp_path):
    old, new, prompt = tmp_path / "old", tmp_path / "new", Prompt("p", 3)
    async with running([old]) as node:
        await node.save(prompt)
    old.rename(tmp_path / "away")
    old.touch()
    async with running([old, new]) as node:
        await node.clear()
    old.unlink()
    (tmp_path / "away").rename(old)
    async with running([old, new]) as node:
        assert await node.restores(prompt) == 0
    async with running([old]) as node:
        await node.save(prompt)
    async with running([old, new]) as node:
        assert await node.restores(prompt) == 3


@in_loop
async def test_a_removal_that_no_drive_can_note_says_so_and_still_holds(tmp_path):
    folder, removed, kept = tmp_path / "a", Prompt("removed", 2), Prompt("kept", 2)
    async with running([folder], deadline=1) as node:
        await node.save(removed)
        await node.save(kept)
        folder.rename(tmp_path / "away")
        folder.touch()
        await until(lambda: node.problems)
        with pytest.raises(DriveFailed, match="unless the daemon restarts"):
            await node.remove(removed)
        await node.store.clear(None)
        (tmp_path / "away").rename(tmp_path / "back")
        folder.unlink()
        (tmp_path / "back").rename(folder)
        await until(lambda: not node.problems)
    async with running([folder]) as node:
        assert [await node.restores(prompt) for prompt in (removed, kept)] == [0, 2]


@in_loop
async def test_blocks_expire_while_it_runs_and_while_it_does_not(tmp_path, clock):
    old, young = Prompt("old", 3), Prompt("young", 2)
    async with running([tmp_path], max_age=3600) as node:
        await node.save(old)
        clock[0] += 3000
        await node.save(young)
        assert await node.restores(old) == 3
        await node.store.clear(None)
        clock[0] += 601
        assert [await node.restores(prompt) for prompt in (old, young)] == [0, 2]
        assert node.disk.stats().expired_blocks == 3
    clock[0] += 3000
    for max_age in 3600, None:
        async with running([tmp_path], max_age=max_age) as node:
            assert not node.disk.stored()


@in_loop
async def test_near_the_write_limit_only_blocks_that_were_used_again_are_written(tmp_path, clock):
    cold, late, hot = (
        Prompt(name, n, kib=64) for name, n in (("cold", 16), ("late", 2), ("hot", 8))
    )
    async with running([tmp_path], 8 * MIB, 4 * MIB, write_limit=MIB) as node:
        await node.put(cold)
        assert await node.disk.flush(60) == 16 - 11  # three quarters, less the headers
        await node.put(late)
        await node.put(hot)
        await node.get(hot)
        await node.disk.flush(60)
        assert (node.on_disk(late), node.on_disk(hot)) == ([], [0, 1, 2, 3])
        assert node.disk.stats().drives[0].written_bytes <= MIB
    async with running([tmp_path], 8 * MIB, write_limit=MIB) as node:
        await node.put(late)
        assert await node.disk.flush(60) == 2
        clock[0] += 12 * 3600
        assert await node.disk.flush(60) == 0


@in_loop
async def test_a_limit_of_one_size_a_day_allows_the_first_fill(tmp_path, clock):
    async with running([tmp_path], 2 * MIB, write_limit=2 * MIB) as node:
        await node.save(Prompt("fill", node.disk.capacity >> 16, kib=64))


@in_loop
async def test_retained_blocks_outlast_others(tmp_path):
    retained, plain = Prompt("retained", 3, kib=64), Prompt("plain", 3, kib=64)
    async with running([tmp_path]) as node:
        node.disk.retained.count(retained.space, retained.keys, 1)
        node.disk.mark_retained(retained.space, retained.keys)
        for prompt in retained, plain, *(Prompt(f"p{n}", 3, kib=64) for n in range(12)):
            await node.save(prompt)
            await node.store.clear(None)
        assert [await node.restores(prompt) for prompt in (retained, plain)] == [3, 0]


@pytest.mark.parametrize("writers", [1, 2])
@in_loop
async def test_a_shard_reads_only_its_half(tmp_path, writers):
    prompt, shard = Prompt("p", 3, kib=256), kvd.Shard(tp=(1, 2))
    async with running([tmp_path]) as node:
        await node.save(prompt, tp=writers)
        await node.store.clear(None)
        before, wants = node.disk.stats().drives[0].read_bytes, wants_of(prompt.model, (shard,))
        async with Pull(node.store, prompt.model, wants, prompt.keys, [node.disk.source()]) as pull:
            await pull.wait_for_all_offers()
            await pull.fetch(node._fetcher)
        assert await node.store.prefix_length(wants, prompt.keys) == 3
        assert node.disk.stats().drives[0].read_bytes - before == 3 * ((128 << 10) + 64)
        assert np.array_equal(await node.pull(prompt), prompt.data)


@in_loop
async def test_what_the_pool_evicts_during_its_write_is_never_served_wrong(tmp_path):
    prompts = [Prompt(f"p{n}", 4, kib=128) for n in range(40)]
    async with running([tmp_path], 32 * MIB, MIB) as node:
        for prompt in prompts:
            await node.put(prompt)
            await asyncio.sleep(0.001)
        assert await node.disk.flush(60) == 0
        assert sum([await node.restores(prompt) for prompt in prompts]) >= 4
        assert not node.disk.stats().corrupt_blocks


@in_loop
async def test_the_backlog_of_a_hung_drive_stays_within_the_pool(tmp_path, monkeypatch):
    faults, last = Faults(monkeypatch, tmp_path), Prompt("last", 4, kib=64)
    async with running([tmp_path], 8 * MIB, MIB, deadline=600) as node:
        faults.hang("write")
        try:
            for prompt in *(Prompt(f"p{n}", 4, kib=64) for n in range(60)), last:
                await node.put(prompt)
                await asyncio.sleep(0.003)
            assert await node.disk.flush(0.01) == 16
            assert node.disk.stats()[1:] == (0, 16, 0, 0, 0, 61 * 4 - 16)
            assert node.disk._backlog.size <= 2 * MIB
        finally:
            faults.mend()
        assert await node.disk.flush(60) == 0
        assert node.disk.stats().blocks == 16 and await node.restores(last) == 4


@in_loop
async def test_a_part_of_a_block_is_kept_until_the_whole_replaces_it(tmp_path):
    prompt = Prompt("p", 3, kib=64)
    async with running([tmp_path]) as node:
        await node._copy(
            node._transfers.put, prompt, prompt.keys, prompt.data[:, :1].copy(), (0, 2)
        )
        assert await node.disk.flush(60) == 0
        assert node.disk.stored() == {prompt.space: (3, 96 << 10)} and not node.on_disk(prompt)
        await node.save(prompt, tp=2)
    async with running([tmp_path]) as node:
        assert node.disk.stored() == {prompt.space: (3, 192 << 10)}
        assert await node.restores(prompt) == 3


@in_loop
async def test_models_come_and_go_past_what_a_header_holds(tmp_path):
    prompts = [Prompt("p", 1, kib=2, model=f"model{n}") for n in range(120)]
    async with running([tmp_path]) as node:
        for prompt in prompts:
            await node.put(prompt)
            await until(lambda p=prompt: node.on_disk(p))
            await node.store.clear(None)
    async with running([tmp_path]) as node:
        assert [await node.restores(prompt) for prompt in prompts[:1] + prompts[-40:]] == [0] + [
            1
        ] * 40


@in_loop
async def test_a_snapshot_has_the_blocks_whose_loss_is_yet_to_be_told(tmp_path):
    """A failed drive's blocks are withdrawn over many turns of the event loop."""
    async with running([tmp_path]) as node:
        await node.save(Prompt("p", 3))
        (volume,) = node.disk._blocks.volumes.values()
        volume.end()
        mirror = Mirror(node.disk)
        assert len(mirror.names()) == 3
        await node.disk._blocks.lose(volume)
        assert not mirror.names()


@in_loop
async def test_a_small_pool_of_hot_blocks_gives_new_ones_time_to_be_written(tmp_path):
    """No hit in the pool rewards that, so its eviction would learn to drop them at once."""
    rng, hot, once = random.Random(0), [Prompt(f"hot {n}", 32, 2) for n in range(24)], []
    async with running([tmp_path], pool=512 * 2048) as node:
        for number in range(300):
            once.append(Prompt(f"once {number}", 16, 2))
            for prompt in (rng.choice(hot), once[-1]):
                await node.store.lookup(wants_of(prompt.model, ()), prompt.keys)
                await node.put(prompt)
            # At most 64 blocks have been put since, which is an eighth of the pool.
            assert all(node.store.find(p.space, p.keys).all() for p in once[-2:])
