"""The part of `kvd status` that says why there are hits, or none."""

from typing import Any

from kvd.cli.tables import table
from kvd.protocol import hits
from kvd.system.units import plain

_DETAILS = "config.", "files."  # too many to read, so only --json and near matches show them


def tokens(status: Any) -> str:
    """What became of the tokens that engines' own caches lacked."""
    counts = hits.tokens_from(status.tokens)
    if not counts:
        return "no engine has reported hits or misses since the daemon's start"
    rows = []
    total = counts.total() - counts[hits.HANDED_OFF]
    for kind, names in ("hit", hits.TIERS), ("missed", hits.CAUSES):
        for name in names:
            if count := counts[kind, name]:
                what = f"{kind}: {name.replace('_', ' ')}"
                why = hits.CAUSES[name] if kind == "missed" else ""
                rows.append((what, f"{count:,}", f"{count / total:.1%}", why))
    if count := counts[hits.HANDED_OFF]:
        rows.append(("handed off", f"{count:,}", "", ""))
    title = f"hit rate: {hit_rate(status.tokens)} of the tokens that engines lacked"
    listing = table(("OUTCOME", ">TOKENS", ">SHARE", "WHY"), rows)
    return f"{title}\n{listing}" if total else listing


def hit_rate(counts: Any) -> str:
    hit, missed = sum(counts.hit.values()), sum(counts.missed.values())
    return f"{hit / (hit + missed):.1%}" if hit or missed else "-"


def model(described: Any) -> str:
    """A model by its user's name, with what its identity is made of, and its near matches."""
    owner = f" of tenant {described.tenant}" if described.tenant else ""
    state = "an engine runs it" if described.running else "no engine runs it"
    facts = [("model", described.model)]
    facts += [(p.name, p.value) for p in described.parts if not p.name.startswith(_DETAILS)]
    if (rate := hit_rate(described.tokens)) != "-":
        facts.append(("hit rate", rate))
    facts += [("near match", hits.near_match_text(match)) for match in described.near_matches]
    width = max(len(plain(name)) for name, _ in facts)
    lines = [f"  {plain(name):{width}}  {plain(value)}" for name, value in facts]
    return "\n".join([plain(f"{described.title or described.model}{owner}: {state}"), *lines])
