"""What prefill tells decode, in `kv_transfer_params`."""

from typing import Any, NamedTuple


class Handoff(NamedTuple):
    """The "kvd" parameter: where decode finds a prompt's KV, and under which keys."""

    tickets: list[str]
    model: str
    epoch: str  # prefill's: each engine's cache reset moves it to keys of its own
    began: float  # so that decode can refuse KV from before its own reset
    weights: str = ""  # its weight version and its updates since. Older connectors leave it out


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


def tickets(request: Any) -> list[str]:
    """The tickets that the request brings, whether they can be used or not."""
    handoff = parse(request) if wants_remote_prefill(request) else None
    return handoff.tickets if handoff else []


def parse(request: Any) -> Handoff | None:
    """The request's "kvd" parameter, or None if that is missing or malformed."""
    try:
        given = request.kv_transfer_params["kvd"]
        handoff = Handoff(**{name: given[name] for name in Handoff._fields if name in given})
    except (TypeError, KeyError):
        return None
    if not isinstance(handoff.tickets, list) or not isinstance(handoff.began, int | float):
        return None
    texts = [handoff.model, handoff.epoch, handoff.weights, *handoff.tickets]
    return handoff if handoff.tickets and all(isinstance(t, str) for t in texts) else None
