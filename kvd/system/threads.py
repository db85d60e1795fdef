"""Pools of threads that `top -H` and /proc tell apart."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

_PR_SET_NAME = 15


def named_pool(name: str, most: int | None = None) -> ThreadPoolExecutor:
    """A pool whose threads Linux knows by `name`, of up to 15 characters."""
    return ThreadPoolExecutor(most, name, ctypes.CDLL(None).prctl, (_PR_SET_NAME, name.encode()))
