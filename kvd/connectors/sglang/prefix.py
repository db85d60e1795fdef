"""What kvd knows of one request."""

import enum
from dataclasses import dataclass
from typing import Any

from sglang.srt.mem_cache.radix_cache import RadixKey

from kvd.geometry.key_chain import KeyChain


class Phase(enum.Enum):
    NEW = enum.auto()
    ASKING = enum.auto()
    CROWDED = enum.auto()  # its hit is on disk, and other hits fill the daemon's pool
    FOUND = enum.auto()
    CRAMPED = enum.auto()  # there is no room to load, so SGLang may as well compute
    LOADING = enum.auto()
    DONE = enum.auto()


@dataclass(eq=False)
class Prefix:
    """A request's tokens. It is the same on all ranks, but for the keys and `patient_until`."""

    req: Any
    chain: KeyChain
    phase: Phase = Phase.NEW
    lease: int | None = None
    stored: int = 0  # leading blocks that the daemon has, or is being sent
    local: int = 0  # leading tokens that the engine has
    usable: int = 0  # leading tokens that a hit could save
    retries: int = 0
    patient_until: float = 0.0
    is_wanted: bool = False  # SGLang has tried to run it

    def key(self, tokens: int) -> Any:
        return RadixKey.from_req(self.req, self.req.full_untruncated_fill_ids[:tokens])
