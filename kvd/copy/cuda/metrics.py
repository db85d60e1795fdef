"""What Prometheus learns about CUDA workers."""

from prometheus_client import Counter, Gauge

FALLBACK_WORKERS = Gauge(
    "kvd_cuda_fallback_workers", "Attachments that are staged because CUDA IPC failed."
)
PINNED_BYTES = Gauge("kvd_cuda_pinned_bytes", "How much of the pool GPUs can reach directly.")
ERRORS = Counter("kvd_cuda_errors", "Copies that failed with a CUDA error.")
_BYTES = Counter("kvd_cuda_bytes", "Bytes moved between GPUs and the pool.", ["route"])
BYTES = {name: _BYTES.labels(name) for name in ("dma", "dma-bounce", "kernel", "kernel-bounce")}
