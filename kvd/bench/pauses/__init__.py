"""How long another process's empty call waits, at worst, during each of the largest requests."""

from kvd.bench.pauses import models, peers, requests
from kvd.bench.pauses.requests import with_a_disk
from kvd.bench.report import Result

__all__ = ["run", "with_a_disk"]


def run() -> list[Result]:
    return [*requests.run(), *peers.run(), *models.run()]
