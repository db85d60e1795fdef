"""Limits what a tenant's workers have mapped in the daemon."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from kvd.errors import InvalidRequest
from kvd.system.units import format_size

# By default, Linux gives a process 65,530 mappings in 128 TiB. A sparse memfd costs nothing, so
# one tenant could take them all, and then the daemon could neither attach nor allocate.
MAX_MAPPINGS, MAX_BYTES = 1 << 14, 16 << 40


class Mappings:
    """Counts each tenant's, from any thread. The operator has no limit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts, self._bytes = Counter[str](), Counter[str]()

    @contextmanager
    def charged(self, tenant: str, size: int) -> Iterator[None]:
        """Count a mapping within the context, or raise InvalidRequest."""
        with self._lock:
            count, total = self._counts[tenant] + 1, self._bytes[tenant] + size
            if tenant and (count > MAX_MAPPINGS or total > MAX_BYTES):
                raise InvalidRequest(
                    f"the tenant's workers would have {count} memories of {format_size(total)} "
                    f"attached, and the limits are {MAX_MAPPINGS} and {format_size(MAX_BYTES)}; "
                    "close caches that are not in use"
                )
            self._counts[tenant], self._bytes[tenant] = count, total
        try:
            yield
        finally:
            with self._lock:
                self._counts[tenant] -= 1
                self._bytes[tenant] -= size
