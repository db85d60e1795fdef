import subprocess
import sys

from kvd.bench.ports import free_port

TAKE = """
from kvd.bench.ports import free_port
print(*(free_port() for _ in range(1000)))
"""


def test_no_port_is_given_twice_while_its_taker_lives():
    """Two servers once drew the same port, as neither had bound it yet."""
    ours = [free_port() for _ in range(200)]
    theirs = subprocess.check_output([sys.executable, "-c", TAKE], text=True).split()
    assert len({*ours, *map(int, theirs)}) == 1200
