"""Tenants share the disk's room, its names and its write limit."""

from collections import Counter

import numpy as np
import pytest

from kvd.disk.backlog import Backlog
from kvd.disk.format import PAGE
from kvd.disk.write_limit import Budget
from kvd.geometry.model import space_of
from kvd.system import turns
from tests.disk.node import MIB, Prompt, in_loop, running, until
from tests.store.rig import of_tenant


def prompt(tenant, name, count, **options):
    made = Prompt(name, count, **options)
    made.model = of_tenant(tenant, made.model)
    made.space = space_of(made.model, None)
    return made


def halve(node):
    for tier in node.store, node.disk:
        tier.shares.set({"red": tier.capacity // 2, "blue": tier.capacity // 2})


def used(node):
    sizes = Counter()
    for space, (_, size) in node.disk.stored().items():
        sizes[space.tenant] += size / node.disk.capacity
    return sizes


async def flood(node, name, kib):
    for number in range(12):
        await node.put(prompt("red", f"{name} {number}", 256 // kib, kib=kib))
        await node.disk.flush(60)


@pytest.mark.parametrize("kib", [4, 64])
@in_loop
async def test_a_flood_borrows_the_disk_and_gives_a_share_back_for_good(tmp_path, kib):
    # Blue's blocks fit any hole that red's leave. Wider ones could not count on a whole share.
    own_kib = min(kib, 8)
    count = 112 // own_kib
    kept = [prompt("blue", f"kept {number}", count, kib=own_kib) for number in range(8)]
    async with running([tmp_path], 2 * MIB) as node:
        halve(node)
        await flood(node, "first", kib)
        assert used(node)["red"] > 0.8
        for one in kept:
            await node.put(one)
            assert await node.disk.flush(60, "blue") == 0
        await node.store.clear(None)
        await flood(node, "second", kib)
    async with running([tmp_path], 2 * MIB) as node:
        halve(node)
        await flood(node, "third", kib)
        assert [await node.restores(one) for one in kept] == [count] * 8


@pytest.mark.parametrize("share, unwritten", [(4, 0), (2, 1)])
@in_loop
async def test_narrow_holes_are_joined_only_at_a_borrowers_cost(tmp_path, share, unwritten):
    async with running([tmp_path], MIB) as node:
        halve(node)
        capacity = node.disk.capacity
        red = [prompt("red", f"page {number}", 1, kib=4) for number in range(capacity // PAGE)]
        node.disk.shares.set({"red": capacity // share, "blue": capacity // 2})
        for one in red:
            await node.put(one)
        assert await node.disk.flush(60) == 0
        await node.store.clear(None)
        keys = np.concatenate([one.keys for one in red])
        blocks = node.disk._blocks
        is_odd = blocks.rows["page"][blocks.find(red[0].space, keys)] % 2 == 1
        await node.disk.remove([red[0].space], keys[is_odd])
        await node.put(prompt("blue", "two pages", 1))
        assert await node.disk.flush(60, "blue") == unwritten
        assert node.disk.has_whole(red[0].space, keys[~is_odd]).all() == bool(unwritten)


@in_loop
async def test_a_wide_block_clears_no_protected_neighbours(tmp_path):
    kept = [prompt("blue", f"kept {number}", 2) for number in range(30)]
    async with running([tmp_path], 2 * MIB) as node:
        halve(node)
        for number, one in enumerate(kept):
            await node.save(one)
            await node.save(prompt("red", f"between {number}", 5))
        for number in range(3):
            await node.put(prompt("red", f"wide {number}", 1, kib=512))
            await node.disk.flush(60)
        assert all(node.on_disk(one) == [0, 1] for one in kept)


@in_loop
async def test_a_flood_of_shapes_costs_only_its_own_tenant(tmp_path):
    kept, late = prompt("blue", "kept", 2), prompt("blue", "late", 2, model="late")
    async with running([tmp_path], 2 * MIB) as node:
        halve(node)
        await node.save(kept)
        await node.store.clear(None)
        for number in range(120):
            await node.put(prompt("red", "one", 1, kib=4, model=f"model {number}"))
        await node.disk.flush(60)
        assert node.disk.stats().evicted_blocks
        await node.store.clear(None)
        await node.save(late)
        assert node.on_disk(kept) == node.on_disk(late) == [0, 1]


def test_a_tenant_keeps_its_part_of_the_write_limit_and_lends_its_refill(monkeypatch):
    now, parts = [0.0], {"": 0, "red": 0.5, "blue": 0.5}
    monkeypatch.setattr("time.time", lambda: now[0])
    budget = Budget(1600, 100, lambda: parts)
    assert budget.left(True, "red") == 900
    budget.spend(900, "red")
    again = Budget(1600, 100, lambda: parts)
    again.restore(budget.save())
    assert (again.left(True, "red"), again.left(True, "blue")) == (0, 700)
    now[0] += 86400 / 4
    assert again.left(True, "red") == 400


@in_loop
async def test_a_tenants_flush_counts_only_its_own_blocks(tmp_path):
    async with running([tmp_path], MIB, pool=8 * MIB) as node:
        halve(node)
        await node.put(prompt("red", "too wide for the disk", 1, kib=2048))
        await node.put(prompt("blue", "small", 2))
        counts = [await node.disk.flush(60, tenant) for tenant in ("blue", "", "red", None)]
        assert counts == [0, 0, 1, 1]


@in_loop
async def test_a_row_that_changes_tenant_during_a_pruning_is_still_written(tmp_path, monkeypatch):
    monkeypatch.setattr("kvd.disk.backlog._PRUNED_ROWS", 1)
    red, blue, later = prompt("red", "r", 4), prompt("blue", "b", 4), prompt("blue", "later", 4)
    async with running([tmp_path]) as node:
        halve(node)
        backlog = node.disk._backlog
        with monkeypatch.context() as patch:
            patch.setattr(Backlog, "has_queue", False)  # the writer is behind
            for one in red, blue:
                await node.put(one)
                backlog.catch_up()
            pruning = backlog._pruning()
            next(pruning)
            await node.remove(red)
            await node.put(later)
            backlog.catch_up()
            turns.at_once(pruning)
        node.disk._changed.set()
        await until(lambda: not backlog.has_queue and not backlog.flights)
        assert node.on_disk(later) == node.on_disk(blue) == [0, 1, 2, 3]
        assert await node.disk.flush(60) == 0
