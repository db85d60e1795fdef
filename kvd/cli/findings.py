"""The result of one of `kvd doctor`'s checks."""

from typing import NamedTuple

OK, NOTE, WARN, FAIL = "ok", "note", "warn", "FAIL"


class Finding(NamedTuple):
    level: str
    found: str
    cure: str = ""


def finding_from(level: str, message: object) -> Finding:
    """A finding from one of kvd's messages, which are a cause, a semicolon and a cure."""
    found, _, cure = str(message).partition("; ")
    return Finding(level, found, cure)
