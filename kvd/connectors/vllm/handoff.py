"""What prefill tells decode, in `kv_transfer_params`."""

from typing import Any, NamedTuple

from kvd.connectors.vllm.settings import log


class Handoff(NamedTuple):
    tickets: list[str]
    model: str
    epoch: str  # prefill's: each engine's cache reset moves it to keys of its own
    began: float  # so that decode can refuse KV from before its own reset


def wants_remote_decode(request: Any) -> bool:
    return bool((request.kv_transfer_params or {}).get("do_remote_decode"))


def wants_remote_prefill(request: Any) -> bool:
    return bool((request.kv_transfer_params or {}).get("do_remote_prefill"))


def params_for_decode(handoff: Handoff | None) -> dict[str, Any]:
    params: dict[str, Any] = {"do_remote_prefill": True, "do_remote_decode": False}
    return params | ({"kvd": handoff._asdict()} if handoff else {})


def received(request: Any, model: str, reset_at: float) -> Handoff | None:
    """The hand-off that this request brings, if it can be used. It comes from outside."""
    given = (request.kv_transfer_params or {}).get("kvd")
    if given is None or not wants_remote_prefill(request):
        return None
    handoff = _parse(given)
    if handoff is None:
        why = 'its "kvd" parameter is malformed. Pass on what prefill returned, unchanged'
    elif handoff.model != model:
        why = (
            "prefill has other weights, settings or block_tokens. If the weights are copies, give "
            'both engines the same "revision" in kv_connector_extra_config'
        )
    elif handoff.began < reset_at:
        why = "its prefill began before this engine's cache was reset"
    else:
        return handoff
    log.warning("kvd: request %s is computed without its hand-off: %s", request.request_id, why)
    return None


def _parse(given: Any) -> Handoff | None:
    try:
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
