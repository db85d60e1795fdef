"""The connectors' log, which each connector sends to its engine's."""

import logging

log = logging.LoggerAdapter(logging.getLogger("kvd.connectors"))


def send_logs_to(name: str) -> None:
    """Makes `log` write to the logger of this name, in all of the process."""
    log.logger = logging.getLogger(name)


class FailureLog:
    """Logs when calls of one kind begin to fail and when they work again, and nothing between.

    `what` names the calls, in the plural.
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._last: type | None = None

    def note(self, error: BaseException | None) -> None:
        """Takes the outcome of one call."""
        kind = type(error) if error else None
        if kind is not self._last:
            self._last = kind
            if error:
                log.warning("kvd: %s fail, and requests go on without them: %s", self._what, error)
            else:
                log.info("kvd: %s work again", self._what)
