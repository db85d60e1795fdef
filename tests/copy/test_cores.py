"""Copy threads spread over the cores, and a busy thread cannot starve puts."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvd.copy.cpu import cores
from kvd.geometry.plan import COLUMNS, Plan

PLAN, GIB = Plan(np.zeros((64, COLUMNS), np.int64), 2 << 20), 1 << 30


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_thread_leaves_a_core_that_has_a_copy_and_may_still_run_on_any(monkeypatch):
    allowed, masks, set_mask = os.sched_getaffinity(0), [], os.sched_setaffinity
    monkeypatch.setattr(cores, "_current_core", lambda: min(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, m: (masks.append(m), set_mask(0, m)))
    shared = cores.Cores(2)

    def scenario():
        shared.take(0)
        shared.leave(0)
        shared.take(0)
        assert not masks
        shared.take(1)
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scenario).result() == allowed
    assert masks[0] == allowed - {min(allowed)}


@pytest.mark.parametrize(
    ("chunks", "pauses"),
    [
        ([(500, 0.1)], False),  # one stall
        ([(0.5, 1.5)] * 100, False),  # short requests
        ([(3, 0.1), (0, 5)] * 100, False),  # now and then a long one
        ([(3, 0.1)] * 3, True),  # a busy thread
        ([(30, 0.1)] * 2, True),  # many of them
        ([(0, 1000), *[(1.2, 0.1)] * 6], True),  # one that works in bursts, after a quiet time
    ],
)
def test_offers_pause_while_others_have_the_cores_more_than_puts(monkeypatch, chunks, pauses):
    now, shared = [100.0], cores.Cores(1)
    monkeypatch.setattr(cores, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    for lent_ms, copied_ms in chunks:
        now[0] += (lent_ms + copied_ms) / 1e3
        shared.note_offers(lent_ms / 1e3, copied_ms / 1e3)
    assert shared.steps_between_offers(GIB, PLAN) == (0 if pauses else 16)
    now[0] += 0.2
    assert shared.steps_between_offers(GIB, PLAN) == 16
    assert not shared.steps_between_offers(1 << 20, PLAN)


@pytest.mark.parametrize(("size", "steps"), [(2 << 20, 6), (GIB, 16)])
def test_offers_come_more_often_for_a_while_after_a_short_get(monkeypatch, size, steps):
    now, shared = [100.0], cores.Cores(1)
    monkeypatch.setattr(cores, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    shared.note_get(size)
    assert shared.steps_between_offers(GIB, PLAN) == steps
    now[0] += 0.2
    assert shared.steps_between_offers(GIB, PLAN) == 16
