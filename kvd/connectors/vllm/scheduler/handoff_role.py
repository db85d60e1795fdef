"""Decides which hand-offs an engine gives and takes."""

from collections import Counter
from typing import Any

from kvd.connectors.common.logs import log
from kvd.connectors.vllm.handoff_params import (
    Handoff,
    parse,
    wants_remote_decode,
    wants_remote_prefill,
)
from kvd.connectors.vllm.keys.keys import Keys


def is_alone(own: Any, outer: Any) -> bool:
    """Whether the engine, whose `KVTransferConfig` is `outer`, has no connector beside this one."""
    if outer is None:  # two connectors that both answer a hand-off would end the engine
        return False
    children = outer.kv_connector_extra_config.get("connectors", ())
    return outer.kv_connector == own.kv_connector or len(children) == 1


class HandoffRole:
    """Which side of a hand-off this engine takes. It reports each one that it cannot serve."""

    def __init__(self, role: str, alone: bool, model: str, counts: Counter) -> None:
        self._model, self._counts = model, counts
        self.defers = role == "kv_both" and not alone  # to a sibling under MultiConnector
        self.produces = role == "kv_producer"
        self._gives = role != "kv_consumer" and not self.defers
        self._said: set[str] = set()

    def gives(self, request: Any) -> bool:
        return self._gives and wants_remote_decode(request)

    def takes(self, request: Any, keys: Keys) -> Handoff | None:
        """The hand-off that this request brings, if it can be used."""
        if not wants_remote_prefill(request):
            return None
        handoff = parse(request)
        if "kvd" not in request.kv_transfer_params:
            if self.defers:
                self._note_sibling()
                return None
            why = "it brings no ticket. Prefill needs KvdConnector, and its log may say more"
        elif self.produces:
            why = 'this engine is a "kv_producer". Give decode the role "kv_consumer" or "kv_both"'
        elif handoff is None:
            why = 'its "kvd" parameter is malformed. Pass on what prefill returned, unchanged'
        elif handoff.model != self._model:
            why = (
                "prefill has other weights, settings or block_tokens, or another release of vLLM "
                "or kvd. Each engine logs at start what its model's name covers. Pair engines of "
                'one release, and if their weights are the same, give both the same "revision"'
            )
        elif handoff.began < keys.reset_at:
            why = "its prefill began before this engine's cache was reset"
        elif handoff.epoch != keys.epoch and handoff.weights != keys.weights:
            why = (
                "prefill was told another weight version, or has had other updates since. "
                "Update both engines, and tell them the same version"
            )
        else:
            return handoff
        self.miss(request, why)
        return None

    def check_giving(self, request: Any) -> None:
        """Reports a request for a hand-off that this role does not give."""
        if wants_remote_decode(request) and self.defers:
            self._note_sibling()
        elif wants_remote_decode(request) and not self._gives:
            why = 'this engine is a "kv_consumer". Give prefill the role "kv_producer" or "kv_both"'
            self.miss(request, why)

    def miss(self, request: Any, why: str) -> None:
        """Counts a request that goes without its hand-off, and logs each cause once."""
        self._counts["missed_handoffs"] += 1
        if why not in self._said:
            self._said.add(why)
            log.warning(
                "kvd: request %r goes without its hand-off: %s. "
                "From now on, vllm:kvd_missed_handoffs_total counts such requests",
                request.request_id,
                why,
            )

    def _note_sibling(self) -> None:
        if "sibling" not in self._said:
            self._said.add("sibling")
            log.info(
                'kvd: as "kv_both" beside other connectors, it leaves hand-offs to them. If none '
                'of them hands off, give KvdConnector the role "kv_producer" or "kv_consumer"'
            )
