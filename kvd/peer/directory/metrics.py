"""What Prometheus scrapes about the directory."""

from prometheus_client import Counter, Gauge, Histogram

UP = Gauge("kvd_directory_up", "1 if the last exchange with the directory worked.")
LOOKUPS = Counter("kvd_directory_lookups", "Pulls without a ticket that lacked blocks.", ["result"])
LOOKUP_SECONDS = Histogram(
    "kvd_directory_lookup_seconds",
    "Time of the lookups that the directory answered.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1),
)
HINTS = Counter("kvd_directory_hints", "Hints written to the directory.", ["op"])
BACKLOG = Gauge("kvd_directory_backlog_blocks", "Blocks whose hints wait to be written.")
REFILLS = Counter("kvd_directory_refills", "Times that the directory had lost this node's hints.")
for _result in ("found", "none", "failed", "skipped"):
    LOOKUPS.labels(_result)
for _op in ("add", "withdraw"):
    HINTS.labels(_op)
