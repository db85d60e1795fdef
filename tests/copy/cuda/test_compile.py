"""The kernel compiles for real GPUs, without one, and is kept."""

import struct

import pytest

from kvd.copy.cuda import cubin

pytest.importorskip("triton")
EM_CUDA = 190


def test_it_compiles_for_sm_90_once_and_a_torn_copy_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path))
    code = cubin.cubin_for(90)
    assert code[:4] == b"\x7fELF" and struct.unpack_from("<H", code, 18) == (EM_CUDA,)
    assert b".text.run_plan" in code and b"sm_90" in code

    monkeypatch.setattr(cubin, "_compile", lambda *_: b"anew")
    assert cubin.cubin_for(90) == code
    (kept,) = tmp_path.glob("*.cubin")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert cubin.cubin_for(90) == b"anew"


def test_a_cache_folder_that_cannot_be_written_is_no_obstacle(monkeypatch):
    monkeypatch.setenv("CACHE_DIRECTORY", "/dev/null/kvd")
    monkeypatch.setattr(cubin, "_compile", lambda *_: b"anew")
    assert cubin.cubin_for(90) == b"anew"
