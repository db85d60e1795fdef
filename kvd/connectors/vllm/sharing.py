"""Tells the log what an engine shares, what it does not, and why."""

from collections.abc import Sequence

from kvd.connectors.common.logs import log
from kvd.connectors.vllm.messages import Plan, Rank, Rule
from kvd.connectors.vllm.settings import refuse

_LIMITS = {
    Rule.HANDOFF: "is handed off but not reused, since vLLM rebuilds it after a hit",
    Rule.PROMPT: "is shared for prompts only, since R-SWA computes an answer's KV another way",
    Rule.HOST: "is saved once HiSparse has it on the host, so this engine gives no hand-off",
}


def explain(plan: Plan, ranks: Sequence[Rank]) -> None:
    """Logs a line for the model, and one for each group."""
    log.info(
        "kvd: model %s, in blocks of %d tokens. Engines share if they log the same model, "
        "block size and groups",
        plan.model.name,
        plan.model.block_tokens,
    )
    parts = {part.kind: part for rank in ranks for part in rank.parts}
    for kind, name in sorted(plan.groups.items(), key=lambda pair: pair[1]):
        table = plan.tables[parts[kind].table]
        what = _LIMITS.get(table.rule, "is shared")
        if table.every > 1:
            tokens = table.every * plan.model.block_tokens
            what += f" at a prompt's end and every {tokens} tokens, since it is large"
        if parts[kind].unknown:
            what += ". Each rank's pages move whole, so they cross no split"
        elif kind.encoding and not kind.state:
            what += ". Its pages move whole, so they need the same back end, page size and DCP"
        log.info("kvd: %s (layers: %d) %s", name, len(plan.model.groups[name].layers), what)
    if unknown := sorted({part.unknown for part in parts.values()} - {""}):
        log.warning(
            "kvd does not know %s, so this engine shares only with those of the same vLLM release, "
            "back end and split. A newer kvd may know more.",
            ", nor ".join(unknown),
        )


def check_role(role: str, plan: Plan) -> None:
    if role == "kv_producer" and plan.follows(Rule.HOST):
        refuse('HiSparse as "kv_producer"', "use HiSparse for decode, and run prefill without it")


def run_uncached(role: str, why: str) -> None:
    """Lets an engine start that kvd cannot serve, unless hand-offs depend on kvd."""
    if role != "kv_both":
        refuse(f'this model as "{role}": {why}', "hand off with another connector")
    log.warning(
        "kvd: this engine runs uncached, and takes no part in hand-offs: %s. "
        "A newer kvd may serve it.",
        why,
    )
