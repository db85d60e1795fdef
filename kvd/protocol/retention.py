"""What a retention's id and time may be. The bounds are those of vLLM's hints."""

from typing import Any

from kvd.errors import InvalidRequest

DEFAULT_TTL = 300.0
MAX_TTL = 3600.0
MAX_ID = 256  # characters


def checked_id(id: Any) -> str:
    """An id as it is sent. It may come from a user's request, so can be anything."""
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID:
        raise InvalidRequest(f"a retention's id must be a string of 1 to {MAX_ID} characters")
    return id.encode(errors="replace").decode()


def checked_ttl(ttl: Any) -> float:
    if isinstance(ttl, bool) or not isinstance(ttl, int | float) or not 0 < ttl <= MAX_TTL:
        raise InvalidRequest(f"ttl is {ttl!r}; give seconds above 0 and up to {MAX_TTL:.0f}")
    return ttl
