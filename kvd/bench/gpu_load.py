"""A process that saturates the GPU in steps, as an engine does, and times them."""

import select
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

from kvd.bench.timing import timed
from kvd.errors import Unavailable

_STEPS = 500
_STEP_SECONDS = 0.01


class Load:
    """It is idle between measurements."""

    def __enter__(self) -> "Load":
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not self._process.stdin or not self._process.stdout:
            raise Unavailable("the load has no pipes; report this")
        self._orders, self._answers = self._process.stdin, self._process.stdout
        self._answer()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def p99_beside(self, work: Callable[[], object]) -> tuple[float, float]:
        """A step's seconds at the 99th percentile while `work` repeats, and that one's median."""
        self._orders.write(b"\n")
        self._orders.flush()
        seconds = [timed(work)]
        while not select.select([self._answers], [], [], 0)[0]:
            seconds.append(timed(work))
        return self._answer(), statistics.median(seconds)

    def _answer(self) -> float:
        if not (line := self._answers.readline()):
            raise Unavailable("the process that loads the GPU ended; see its error above")
        return float(line)


def _serve() -> None:
    matrix = torch.randn((4096, 4096), dtype=torch.half, device="cuda")
    product = torch.empty_like(matrix)

    def step(products: int) -> float:
        started = time.perf_counter()
        for _ in range(products):
            torch.mm(matrix, matrix, out=product)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    step(20)
    products = max(round(_STEP_SECONDS * 20 / step(20)), 1)
    print(products, flush=True)
    for _ in sys.stdin:
        # The first tenth brings the clocks up.
        seconds = [step(products) for _ in range(_STEPS * 11 // 10)][-_STEPS:]
        print(statistics.quantiles(seconds, n=100)[-1], flush=True)


if __name__ == "__main__":
    _serve()
