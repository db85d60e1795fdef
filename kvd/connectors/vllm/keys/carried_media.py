"""Carries the names of a request's media from prefill to decode, even where there is no ticket."""

from typing import Any

from kvd.connectors.common.digests import digest
from kvd.connectors.common.logs import log
from kvd.connectors.vllm.handoff_params import wants_remote_prefill
from kvd.connectors.vllm.keys.keys import Inputs
from kvd.geometry.key_chain import Medium

PARAMETER = "kvd_media"


def params(inputs: Inputs) -> dict[str, Any]:
    """What prefill adds to `kv_transfer_params`."""
    return {PARAMETER: [list(medium) for medium in inputs.media]}


def adopt(request: Any, inputs: Inputs) -> None:
    """Takes prefill's names for the same media: they depend on how it spells the model's path."""
    ours, theirs = inputs.media, _read(request) or []
    if len(ours) == len(theirs) and all(map(_could_be_same, ours, theirs)):
        inputs.foreign |= not all(medium.contents for medium in ours + theirs)
        inputs.media = theirs


def stand_in(request: Any, inputs: Inputs) -> int:
    """Gives prefill's media to a request that came with only their placeholders.

    Returns how many of its leading tokens must be loaded, because they cannot be computed.
    """
    if (media := _read(request)) is None:
        return request.num_prompt_tokens  # more than any load brings
    if media:
        inputs.media = media
        # Or the engine's own prefix cache would take one image for another.
        request.cache_salt = digest([request.cache_salt, media]).hex()
        request.block_hashes.clear()
        request.update_block_hashes()
    elif isinstance(given := request.kv_transfer_params, dict):
        # The worker shifts this request's positions, for media that kvd was not told of.
        inputs.foreign |= bool(given.get("mrope_position_delta"))
    return max((medium.offset + medium.length for medium in media), default=0)


def _read(request: Any) -> list[Medium] | None:
    """Prefill's media, or None if they are malformed. They come from outside."""
    if not wants_remote_prefill(request):
        return []
    try:
        given = request.kv_transfer_params.get(PARAMETER) or ()
        return [_parse(entry, request.num_prompt_tokens) for entry in given]
    except (TypeError, ValueError, OverflowError):
        log.warning(
            "kvd: the %r of request %r is malformed. Pass on what prefill returned, unchanged",
            PARAMETER,
            request.request_id,
        )
        return None


def _parse(entry: Any, tokens: int) -> Medium:
    offset, length, modality, contents, name = entry
    offset, length = int(offset), int(length)  # a protobuf Struct makes floats of them
    texts = [modality, "" if contents is None else contents, name]
    if not (0 <= offset <= offset + length <= tokens and all(type(t) is str for t in texts)):
        raise ValueError(entry)
    return Medium(offset, length, modality, contents, name)


def _could_be_same(ours: Medium, theirs: Medium) -> bool:
    known = ours.contents and theirs.contents
    return ours[:3] == theirs[:3] and (ours.contents == theirs.contents or not known)
