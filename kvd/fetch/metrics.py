"""What Prometheus scrapes about pulls."""

from prometheus_client import Gauge

WAITING = Gauge("kvd_pulls_waiting", "Pulls that wait, for pending blocks or a turn.", ["on"])
for _reason in ("blocks", "turn"):
    WAITING.labels(_reason)
