"""How many tokens a stored block has. Engines share only if they arrive at the same number."""

import math
from collections.abc import Iterable

DEFAULT_BLOCK_TOKENS = 128


def block_tokens_for(sizes: Iterable[int], wanted: int | None = None) -> int:
    """The tokens to a stored block. It is not the page's size, so that other page sizes share."""
    return math.lcm(wanted or DEFAULT_BLOCK_TOKENS, *sizes)
