"""Copies the part of a piece that a reader wants from a buffer to its slot."""

import ctypes

import numpy as np

from kvd.system.native import compiled


def copy_runs(runs: np.ndarray, sources: np.ndarray, targets: np.ndarray, keep: object) -> None:
    """Copy rows of (source offset, target offset, bytes) between each pair of addresses."""
    ends = (runs[:, :2] + runs[:, 2:]).max(axis=0, initial=0).tolist()
    for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
        _copy(runs, _memory(source, ends[0]), _memory(target, ends[1]))


def _memory(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


@compiled
def _copy(runs: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
    for run in runs:
        old, new = source[run[0] : run[0] + run[2]], target[run[1] : run[1] + run[2]]
        for i in range(len(old)):
            new[i] = old[i]
