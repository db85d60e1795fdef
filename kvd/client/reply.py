"""The future of a request, whose waiter may read the reply itself."""

import time
from collections.abc import Callable
from concurrent.futures import Future

READ_SECONDS = 0.1  # after so long, a hand-over between threads no longer matters


class Reply(Future[None]):
    """It cannot be cancelled, since the daemon would go on all the same.

    The first `result` calls `read`, which spares a short request the waking of a second thread.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.read: Callable[[Reply], None] | None = None

    def result(self, timeout: float | None = None) -> None:
        read, self.read = self.read, None
        if read and timeout is None:
            read(self)
        elif read and timeout and timeout > READ_SECONDS:
            deadline = time.monotonic() + timeout
            read(self)
            timeout = deadline - time.monotonic()
        return super().result(timeout)

    def end_here(self) -> bool:
        """End well, unless callbacks wait: they may need a lock that this thread holds."""
        with self._condition:
            if self._done_callbacks:  # type: ignore[attr-defined]
                return False
            self.set_result(None)
            return True
