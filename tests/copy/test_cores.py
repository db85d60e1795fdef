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


def test_offers_pause_only_once_two_in_a_row_were_kept(monkeypatch):
    now, shared = [100.0], cores.Cores(1)
    monkeypatch.setattr(cores, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def steps_after(seconds, kept):
        now[0] += seconds
        if kept:
            shared.note_kept()
        return shared.steps_between_offers(GIB, PLAN)

    steps = [steps_after(*step) for step in [(0, True), (1, True), (0.005, True), (0.2, False)]]
    assert steps == [16, 16, 0, 16] and not shared.steps_between_offers(1 << 20, PLAN)
