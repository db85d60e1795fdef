"""Compiled functions: what they take and give, and when their machine code is used again."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import kvd
from kvd.system.native import compiled, fence, loader

ROW = np.dtype([("small", "u2"), ("words", "u8", 2)])


class Tables(NamedTuple):
    rows: np.ndarray
    grid: np.ndarray


@compiled
def echo(number, word, flag, share):
    return number, (word, flag), share


@compiled
def total(numbers):
    found = 0
    for index in range(len(numbers)):
        found += numbers[index]
    return found


@compiled
def fill(t, row):
    t.rows[row].words[1] = t.grid[1, 2] + t.rows[row].small


@compiled
def await_answer(flags):
    flags[0] = 1
    while not flags[1]:
        fence()


@compiled
def refuse(number):
    if number:
        raise ValueError


def test_numbers_come_back_whole():
    assert echo(-(2**63), np.uint64(2**64 - 1), True, 0.5) == (-(2**63), (2**64 - 1, True), 0.5)
    assert echo(np.uint32(7), np.uint64(0), np.False_, np.float64(2)) == (7, (0, False), 2.0)
    with pytest.raises(OverflowError):
        echo(2**63, np.uint64(0), True, 0.5)


def test_code_never_runs_on_an_array_of_another_kind():
    numbers = np.arange(10)
    for _ in range(2):
        assert total(numbers) == 45
        assert total(numbers[::-3]) == 18
        assert total(numbers.astype(np.int8)) == 45
        assert total(np.frombuffer(numbers.tobytes(), np.int64)) == 45
    with pytest.raises(TypeError, match="numbers, arrays and tuples, not list"):
        total([1])
    with pytest.raises(TypeError):
        total(numbers, numbers)


def test_tables_are_changed_in_place_unless_they_are_read_only():
    t = Tables(np.zeros(3, ROW), np.arange(8, dtype=np.uint64).reshape(2, 4))
    t.rows["small"] = 10, 20, 30
    assert fill(t, 1) is None
    assert t.rows["words"].tolist() == [[0, 0], [0, 26], [0, 0]]
    counts = [sys.getrefcount(each) for each in (t, *t, ROW)]
    fill(t, 2)
    assert [sys.getrefcount(each) for each in (t, *t, ROW)] == counts
    t.rows.flags.writeable = False
    assert fill._entries[0](t, 0) is NotImplemented


def test_other_threads_run_meanwhile():
    flags = np.zeros(2, np.int64)
    thread = threading.Thread(target=await_answer, args=(flags,), daemon=True)
    thread.start()
    while thread.is_alive() and not flags[0]:
        thread.join(0.01)
    flags[1] = 1
    thread.join()
    assert flags[0]


def test_an_exception_reaches_python():
    refuse(0)
    with pytest.raises(RuntimeError, match="refuse raised"):
        refuse(1)


@pytest.mark.skipif(len(loader.PROCESSORS) == 1, reason="only x86 has several kinds of code")
@pytest.mark.parametrize(
    ("lacks", "best"),
    [("", "x86-64-v4"), ("avx512vl", "x86-64-v3"), ("avx2", "x86-64"), ("movbe", "x86-64")],
)
def test_a_processor_gets_no_instruction_that_it_lacks(monkeypatch, lacks, best):
    monkeypatch.setattr(loader, "_has", lambda feature: feature != lacks)
    assert loader.best_of(loader.PROCESSORS) == best


SOURCES = {
    "constants.py": "STEP = 1\nUNUSED = 1\n",
    "inner.py": """
import constants
from kvd.system.native import compiled

@compiled
def step(number):
    return number + constants.STEP
""",
    "outer.py": """
import sys
from inner import step
from kvd.system.native import compiled

@compiled
def twice(number):
    return step(step(number))

print(twice(10), "compiled" if "numba" in sys.modules else "loaded")
""",
}


def test_code_is_kept_until_what_went_into_it_changes(tmp_path):
    for name, text in SOURCES.items():
        (tmp_path / name).write_text(text)
    # A copy, so that the only machine code is this test's.
    skipped = shutil.ignore_patterns("__pycache__", "machine-code")
    shutil.copytree(Path(kvd.__file__).parent, tmp_path / "kvd", ignore=skipped)
    env = os.environ | {name: str(tmp_path) for name in ("CACHE_DIRECTORY", "XDG_CACHE_HOME")}

    def run():
        command = [sys.executable, "-B", "outer.py"]
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).strip()

    def edit(name, old, new):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))

    assert run() == "12 compiled"
    edit("constants.py", "UNUSED = 1", "UNUSED = 2")
    assert run() == "12 loaded"
    edit("constants.py", "STEP = 1", "STEP = 2")
    assert run() == "14 compiled"
    edit("inner.py", "number +", "number -")
    assert run() == "6 compiled"
    for file in (tmp_path / "machine-code").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert run() == "6 compiled"
