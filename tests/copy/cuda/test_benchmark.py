"""`kvd bench gpu` runs to its end on the stand-in, so that no minute on a real GPU is lost."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from kvd.bench import gpu as bench


def test_a_case_takes_its_route_and_keeps_its_bytes(gpu, libraries, monkeypatch, tmp_path):
    def random_bytes(size):
        return gpu.empty((size,), dtype=torch.uint8).random_()

    load = SimpleNamespace(p99_beside=lambda work: (work(), (1.0, 1.0))[1])
    env = {"LD_LIBRARY_PATH": libraries / "13.0", "STAND_IN": tmp_path}
    env["XDG_CACHE_HOME"] = libraries / "cache"
    monkeypatch.setattr(bench, "local_daemon", partial(bench.local_daemon, env))
    monkeypatch.setattr(bench, "_SIZE", 32 << 20)
    monkeypatch.setattr(bench, "_ROUNDS", 1)
    monkeypatch.setattr(bench, "_CASES", bench._CASES[2:3])
    monkeypatch.setattr(bench, "_random_bytes", random_bytes)
    monkeypatch.setattr(bench, "Load", lambda: nullcontext(load))
    monkeypatch.setattr(torch, "ones", lambda size, dtype, **_: torch.zeros(size, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 2 << 30))
    lines = [result.line() for result in bench.run()]
    assert len(lines) == 9 and all(line.startswith("MLA, bf16, TP8: ") for line in lines)
