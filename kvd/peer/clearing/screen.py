"""Holds other nodes' offers against what has been cleared and removed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kvd.errors import PullFailed
from kvd.fetch.inventory import Inventories
from kvd.geometry.model import Model, Space, tenant_of
from kvd.peer.clearing.removed_keys import RemovedKeys
from kvd.peer.clearing.stamps import MAX_WAIT, covering, now

if TYPE_CHECKING:  # a node without a directory does not load redis
    from kvd.peer.clearing.clears import Clears


class Screen:
    def __init__(self, clears: "Clears | None", removed: RemovedKeys) -> None:
        self._clears = clears
        self._removed = removed

    def cleared(self, tenant: str, model: str) -> int:
        """The stamp of the last clear of a model that this node has finished, or 0."""
        return covering(self._clears.done, tenant, model) if self._clears else 0

    def check_source(self, model: Model, cleared: int, has_ticket: bool) -> None:
        """Raise PullFailed if a node whose offer says `cleared` has a clear still to do.

        A ticket is refused only while a command may be waiting to report that clear as done.
        After that, hand-offs do not depend on the directory.
        """
        known = covering(self._clears.known, tenant_of(model), model.name) if self._clears else 0
        if cleared < known and not (has_ticket and now() - known > MAX_WAIT * 1e6):
            raise PullFailed(
                "it has not done the cluster's last clear of the model; if this lasts, upgrade "
                "it, and check that it reaches the directory"
            )

    async def note_removed(self, spaces: Sequence[Space], keys: np.ndarray) -> None:
        """Take these blocks of one model from no node again, until the cluster is rid of them."""
        await self._removed.add(spaces, self._known(spaces[0]), keys)

    async def without_removed(self, offered: Inventories, keys: np.ndarray) -> Inventories:
        sound = dict(offered)
        for space, inventory in offered.items():
            if len(removed := await self._removed.among(space, self._known(space), keys)):
                sound[space] = inventory.without(removed)
        return sound

    def _known(self, space: Space) -> int:
        return covering(self._clears.known, space.tenant, space.model_name) if self._clears else 0
