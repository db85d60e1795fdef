"""The largest requests that kvd takes, and the check that enforces them."""

import operator
from typing import Any

from kvd.errors import InvalidRequest

MAX_KEYS = 1 << 18  # a million tokens in blocks of four
MAX_KEY_BYTES = 64
MAX_PAGES = 1 << 21
MAX_LAYERS = 4096  # layer numbers lie below this
MAX_TENSORS = 2048
MAX_HEADS = 4096
MAX_BLOCK_TOKENS = 1 << 15
MAX_GROUPS = 256
MAX_SHARDS = 1024
MAX_NAME = 4096
MAX_PAGES_PER_BLOCK = 1 << 16  # over all layers: each is a row of the plan


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """`value` as an int, if it is one from `low` to `high`."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise InvalidRequest(f"{name} is {value!r}; give a whole number from {low} to {high}")
    return number


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidRequest(f"{count} {what} are over the limit of {limit}; send fewer at a time")
