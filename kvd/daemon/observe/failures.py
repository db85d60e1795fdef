"""Counts a request's failure, and says it in the protocol's terms."""

import logging

from kvd import errors
from kvd.daemon.observe import metrics
from kvd.protocol import wire

log = logging.getLogger(__name__)


def reported(op: str, error: Exception) -> errors.Error:
    metrics.failed(op, error)
    if type(error) in wire.STATUS_CODES and isinstance(error, errors.Error):
        return error
    log.error("%s failed", op, exc_info=error)
    return errors.Unavailable(f"the daemon failed ({error!r}); see its log, and report this")
