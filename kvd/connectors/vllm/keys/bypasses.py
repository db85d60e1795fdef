"""Why a request may go without kvd. Each cause is logged once, with its cure, and counted."""

from collections import Counter

from kvd.connectors.common.logs import log

CAUSES = {
    "prompt_embeds": "its prompt holds embeddings, which keys do not cover. Send tokens",
    "streamed_input": "its input is streamed, so its tokens may change. Send whole prompts",
    "unknown_field": (
        "a field that kvd does not know holds something other than JSON data. Leave it unset"
    ),
    "unknown_adapter": (
        "its adapter did not come from one local directory that is the same on every rank, or "
        'hashing it took longer than "timeout". Load it from such a directory'
    ),
    "load_inplace": (
        "it has load_inplace, so the workers read its adapter again at every step. Pass that to "
        "add_lora once, and leave it out of requests"
    ),
    "changed_adapter": (
        "its adapter changed while it was under way. Let requests end before you replace theirs"
    ),
    "unknown_media": (
        "the engine's scheduler does not see the contents of its media. Send them with the "
        "request, and leave --mm-processor-cache-type at lru"
    ),
    "stale_media": (
        "the engine may hold an encoding of other media under the same uuid, or one by other "
        "weights. Give each item a uuid of its own, and reset the encoder cache with the weights"
    ),
    "stale_prefix": (
        "the engine's own prefix cache gave it KV of earlier weights, of an earlier adapter, or of "
        "unknown origin. Reset the prefix cache after each change"
    ),
    "foreign_kv": (
        "another engine or connector gave it KV, maybe of other weights or media. Hand off through "
        "kvd, between engines that were told the same weight version"
    ),
}


class Bypasses:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # by cause, since they were last reported
        self._logged: set[str] = set()

    def note(self, cause: str, request_id: str, detail: str = "") -> None:
        self.counts[cause] += 1
        if cause not in self._logged:
            self._logged.add(cause)
            log.warning(
                "kvd: request %r bypasses kvd (%s): %s. More of this kind are only counted.",
                request_id,
                f"{cause}, {detail!r}" if detail else cause,
                CAUSES[cause],
            )
