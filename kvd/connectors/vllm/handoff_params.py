"""What prefill tells decode, in `kv_transfer_params`."""

from collections import Counter
from typing import Any, NamedTuple

from kvd.connectors.common.logs import log


class Handoff(NamedTuple):
    tickets: list[str]
    model: str
    epoch: str  # prefill's: each engine's cache reset moves it to keys of its own
    began: float  # so that decode can refuse KV from before its own reset


def wants_remote_decode(request: Any) -> bool:
    return _asks(request, "do_remote_decode")


def wants_remote_prefill(request: Any) -> bool:
    return _asks(request, "do_remote_prefill")


def _asks(request: Any, flag: str) -> bool:
    params = request.kv_transfer_params  # it comes from outside
    return isinstance(params, dict) and bool(params.get(flag))


def params_for_decode(handoff: Handoff | None) -> dict[str, Any]:
    params: dict[str, Any] = {"do_remote_prefill": True, "do_remote_decode": False}
    return params | ({"kvd": handoff._asdict()} if handoff else {})


def is_alone(own: Any, outer: Any) -> bool:
    """Whether the engine, whose `KVTransferConfig` is `outer`, has no connector beside this one."""
    if outer is None:  # two connectors that both answer a hand-off would end the engine
        return False
    children = outer.kv_connector_extra_config.get("connectors", ())
    return outer.kv_connector == own.kv_connector or len(children) == 1


class Role:
    """Which side of a hand-off this engine takes. It reports each one that it cannot serve."""

    def __init__(self, role: str, alone: bool, model: str, counts: Counter) -> None:
        self._role, self._model, self._counts = role, model, counts
        self.defers = role == "kv_both" and not alone  # to a sibling under MultiConnector
        self._gives = role != "kv_consumer" and not self.defers
        self._said: set[str] = set()

    def gives(self, request: Any) -> bool:
        return self._gives and wants_remote_decode(request)

    def takes(self, request: Any, reset_at: float) -> Handoff | None:
        """The hand-off that this request brings, if it can be used."""
        if not wants_remote_prefill(request):
            return None
        handoff = _parse(request)
        if "kvd" not in request.kv_transfer_params:
            if self.defers:
                self._note_sibling()
                return None
            why = "it brings no ticket. Prefill needs KvdConnector, and its log may say more"
        elif self._role == "kv_producer":
            why = 'this engine is a "kv_producer". Give decode the role "kv_consumer" or "kv_both"'
        elif handoff is None:
            why = 'its "kvd" parameter is malformed. Pass on what prefill returned, unchanged'
        elif handoff.model != self._model:
            why = (
                "prefill has other weights, settings or block_tokens. If the weights are the same, "
                'give both engines the same "revision" in kv_connector_extra_config'
            )
        elif handoff.began < reset_at:
            why = "its prefill began before this engine's cache was reset"
        else:
            return handoff
        self.miss(request, why)
        return None

    def check_giving(self, request: Any) -> None:
        if wants_remote_decode(request) and self.defers:
            self._note_sibling()
        elif wants_remote_decode(request) and not self._gives:
            why = 'this engine is a "kv_consumer". Give prefill the role "kv_producer" or "kv_both"'
            self.miss(request, why)

    def miss(self, request: Any, why: str) -> None:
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


def tickets(request: Any) -> list[str]:
    """Those that the request brings, whether they can be used or not."""
    handoff = _parse(request) if wants_remote_prefill(request) else None
    return handoff.tickets if handoff else []


def _parse(request: Any) -> Handoff | None:
    try:
        given = request.kv_transfer_params["kvd"]
        handoff = Handoff(*(given[name] for name in Handoff._fields))
    except (TypeError, KeyError):
        return None
    if not isinstance(handoff.tickets, list) or not isinstance(handoff.began, int | float):
        return None
    texts = [handoff.model, handoff.epoch, *handoff.tickets]
    return handoff if handoff.tickets and all(isinstance(t, str) for t in texts) else None


def stop_short(request: Any, tokens: int, config: Any, lookahead: int) -> None:
    """Make prefill compute only the first `tokens` of its prompt, and then end.

    Decode must compute the prompt's last token to sample from it, and a recurrent state cannot be
    wound back. The token that prefill samples is then meaningless, and proxies drop it anyway.
    """
    for ids in request.prompt_token_ids, request._all_token_ids:
        del ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request.truncate_block_hashes(config.hash_block_size, lookahead)
