"""Sizes, times and names, as people type and read them."""

import difflib
import re
from collections.abc import Iterable
from fractions import Fraction

_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*(%|b|bytes?|([kmgtp])(i?b?))?", re.ASCII)
_TIME = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*(s|m|min|h|d)?", re.ASCII)
_SECONDS = {None: 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
MAX_SECONDS = 3650 * _SECONDS["d"]
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def parse_size(text: str, whole: int) -> int:
    """A size in bytes. GB is 10^9; GiB, Gi and G are 2^30; a percentage is of `whole`."""
    match = _SIZE.fullmatch(" ".join(text.lower().split()))
    if not match:
        raise ValueError("give a size such as 64GiB, 1.5 TB or 50%")
    number = Fraction(match[1].replace("_", ""))
    if match[2] == "%":
        if number > 100:
            raise ValueError("give at most 100%")
        return int(number * whole / 100)
    power = "kmgtp".index(match[3]) + 1 if match[3] else 0
    return int(number * (1000 if match[4] == "b" else 1024) ** power)


def parse_seconds(text: str) -> float:
    """A time above 0 and up to ten years, in seconds, which is also the unit if it has none."""
    match = _TIME.fullmatch(text.strip().lower())
    seconds = float(match[1]) * _SECONDS[match[2]] if match else 0
    if not 0 < seconds <= MAX_SECONDS:
        raise ValueError("give a time above 0 and up to 3650d, such as 30s, 90m, 12h or 7d")
    return seconds


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{round(size / 1024**power, 1):g} {_UNITS[power]}"


def plain(text: str, limit: int | None = None) -> str:
    """The text, with escapes for what could break a line, drive a terminal or turn text around."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if limit and len(text) > limit:
        # The middle goes: names differ in their revision, and a traceback ends with its cause.
        half = (limit - 3) // 2
        return f"{text[:half]}...{text[-half:]}"
    return text


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The known name that is most like `name`, unless its likeness is below `cutoff`."""
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)
