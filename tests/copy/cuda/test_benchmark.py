"""`kvd bench gpu` runs to its end on the stand-in, so that no minute on a real GPU is lost."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import kvd
from kvd.bench import gpu as bench


def test_a_missed_target_fails_it_and_loses_no_figure(gpu, libraries, monkeypatch, tmp_path):
    def device_bytes(size, is_vmm, undo):
        return (gpu.vmm_empty if is_vmm else gpu.empty)((size,), dtype=torch.uint8)

    load = SimpleNamespace(p99_beside=lambda work: (work(), (1.0, 1.0))[1])
    env = {"LD_LIBRARY_PATH": libraries / "13.0", "STAND_IN": tmp_path}
    env["XDG_CACHE_HOME"] = libraries / "cache"
    monkeypatch.setattr(bench, "local_daemon", partial(bench.local_daemon, env))
    monkeypatch.setattr(bench, "_SIZE", 32 << 20)
    monkeypatch.setattr(bench, "_ROUNDS", 1)
    monkeypatch.setattr(bench, "_CASES", bench._CASES[2:3])
    monkeypatch.setattr(bench, "_device_bytes", device_bytes)
    monkeypatch.setattr(bench, "Load", lambda: nullcontext(load))
    monkeypatch.setattr(torch, "ones", lambda size, dtype, **_: torch.zeros(size, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 2 << 30))
    results = []
    monkeypatch.setattr(bench, "_MOST_DELAY", 1.0)
    with pytest.raises(kvd.Error, match="p99 step of another process, in puts"):
        results.extend(bench.run())
    assert len(results) == 10
    assert results[1].name == "MLA, bf16, TP8, cuda-vmm: by dma" and 1 <= results[1].ratio < 1.01
