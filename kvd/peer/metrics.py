"""What Prometheus scrapes about other nodes."""

from prometheus_client import Counter

SERVED_BYTES = Counter("kvd_peer_served_bytes", "Bytes written to other nodes' pools.")
FAILED_READS = Counter(
    "kvd_peer_failed_reads", "Other nodes' pulls that this one refused or could not finish."
)
FALLBACKS = Counter(
    "kvd_pull_fallbacks", "Sources from the directory that failed, and so cost a miss."
)
AGENTS_RETIRED = Counter("kvd_nixl_agents_retired", "NIXL agents replaced after a failure.")
DIRECT_BYTES = Counter(
    "kvd_peer_direct_bytes",
    "Bytes pulled without NIXL: from the memory of a daemon on this host, or over plain TCP.",
    ["transport"],
)
for _transport in ("memory", "tcp"):
    DIRECT_BYTES.labels(_transport)
