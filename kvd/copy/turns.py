"""Shares one resource among the tenants that have work for it, by the bytes that each has had."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Turns(Generic[T]):
    """A line of work for each tenant. A line that is false is idle, and saves up no credit."""

    def __init__(self, new_line: Callable[[], T]) -> None:
        self._new_line = new_line
        self._lines: dict[str, T] = {}
        self._served: dict[str, int] = {}
        self._now = 0  # what the tenant that was served last had had before

    @property
    def tenants(self) -> int:
        """How many have ever had work."""
        return len(self._lines)

    def line_of(self, tenant: str) -> T:
        """The line to which a tenant's work is added."""
        if tenant not in self._lines:
            self._lines[tenant], self._served[tenant] = self._new_line(), 0
        self._served[tenant] = max(self._served[tenant], self._now)
        return self._lines[tenant]

    def next(self) -> T | None:
        """The line with work that has had the least."""
        waiting = (tenant for tenant, line in self._lines.items() if line)
        tenant = min(waiting, key=self._served.__getitem__, default=None)
        return None if tenant is None else self._lines[tenant]

    def charge(self, tenant: str, size: int) -> None:
        self._now = self._served[tenant]
        self._served[tenant] += size
