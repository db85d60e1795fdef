"""The end of the process."""

import subprocess
import sys

SCRIPT = """
import os, signal, threading
from kvd.system import process
process._TEARDOWN_SECONDS = 0.1
threading.Thread(target=threading.Event().wait).start()
process.exit_soon(78)
os.kill(os.getpid(), signal.SIGTERM)
"""


def test_neither_a_hung_thread_nor_a_second_signal_changes_the_status():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=60).returncode == 78
