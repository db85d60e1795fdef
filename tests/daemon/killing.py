"""Kills a process in the middle of its work."""

import asyncio
import gc
import os
import signal
import time
import traceback


def kill_during(work, is_due, delay):
    """Runs the coroutine `work()` in a child, and kills that `delay` seconds after `is_due()`."""
    gc.collect()  # a child does not inherit a pool's mapping, and must not unmap it
    if not (pid := os.fork()):
        try:
            asyncio.run(work())
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    while not is_due():
        assert os.waitpid(pid, os.WNOHANG) == (0, 0), "the writer failed"
        time.sleep(0.0002)
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
