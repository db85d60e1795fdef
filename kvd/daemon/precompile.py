"""Compiles all that any daemon calls. setup.py runs it, with only the build's requirements."""

import asyncio

from kvd.daemon.warmup import warm_up
from kvd.disk.warmup import warm_up as warm_up_disk

if __name__ == "__main__":
    asyncio.run(warm_up())
    warm_up_disk()
