"""Every failure that kvd reports. Each message names the cause and the cure."""


class Error(Exception):
    """The base of all kvd errors."""


class InvalidRequest(Error, ValueError):
    """The request is wrong in itself. Nothing was copied."""


class Miss(Error):
    """A key is not in the pool. The first `loaded` keys were copied, and no others."""

    def __init__(self, message: str, loaded: int = 0) -> None:
        super().__init__(message)
        self.loaded = loaded


class PoolFull(Error):
    """There is no room. The first `stored` keys are in the pool."""

    def __init__(self, message: str, stored: int = 0) -> None:
        super().__init__(message)
        self.stored = stored


class Unavailable(Error):
    """The daemon is not there, or did not answer. Recompute, and try again later."""


class PullFailed(Error):
    """Blocks could not be fetched from another node. Recompute them."""


def missing(loaded: int, keys: int) -> Miss:
    return Miss(
        f"the pool does not hold this shard's part of key {loaded} of {keys}; compute it, "
        "and take a lease to keep blocks from lookup to get",
        loaded,
    )


def no_room(stored: int, keys: int) -> PoolFull:
    return PoolFull(
        f"only {stored} of {keys} blocks fit: the pool is too small, or the rest of it is leased "
        "or being copied; release leases, or raise the daemon's pool_size",
        stored,
    )
