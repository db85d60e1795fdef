"""Finds the stored models that one nearly matches, and what differs."""

from collections.abc import Iterable, Mapping

from kvd.daemon.observe.hits.descriptions import Description
from kvd.geometry.model import Space
from kvd.protocol.hits import MAX_TEXT
from kvd.system.units import plain
from kvd.v1 import kvd_pb2 as pb

_MOST_MATCHES, _MOST_DIFFERENCES = 3, 8
_BLOCK_SIZE, _GROUPS = "block size", "cache groups"

Stored = list[tuple[Description, int]]  # each model with its blocks


def parts_of(description: Description) -> dict[str, str]:
    """The engine's parts, and those that the daemon sees by itself."""
    groups = plain(", ".join(sorted(description.spaces.values())), MAX_TEXT)
    return description.parts | {_BLOCK_SIZE: str(description.block_tokens), _GROUPS: groups}


def stored_models(described: Iterable[Description], blocks: Mapping[Space, int]) -> Stored:
    """One tenant's models that have blocks. Those that no engine has described have no parts."""
    left = {space.identity.hex(): space for space in blocks}
    stored = []
    for description in described:
        if spaces := [left.pop(name) for name in description.spaces if name in left]:
            stored.append((description, max(blocks[space] for space in spaces)))
    bare: dict[tuple[str, str, int], list[Space]] = {}
    for space in left.values():
        bare.setdefault((space.tenant, space.model_name, space.block_tokens), []).append(space)
    for (tenant, name, size), spaces in bare.items():
        groups = {space.identity.hex(): space.group_name for space in spaces}
        description = Description(tenant=tenant, model=name, block_tokens=size, spaces=groups)
        stored.append((description, max(blocks[space] for space in spaces)))
    return stored


def near_matches(own: Description, stored: Stored) -> list[pb.NearMatch]:
    """The nearest few of the `stored` models, the nearest first."""
    found = []
    for other, blocks in stored:
        if other.key not in own.spaces and (differences := _near_differences(own, other)):
            found.append((differences, other, blocks))
    found.sort(key=lambda one: (not one[1].parts, len(one[0]), -one[2]))
    matches = []
    for differences, other, blocks in found[:_MOST_MATCHES]:
        match = pb.NearMatch(model=other.model, title=other.title, blocks=blocks)
        for part, (here, there) in list(differences.items())[:_MOST_DIFFERENCES]:
            match.differences.add(part=part, own=here, stored=there)
        matches.append(match)
    return matches


def _near_differences(own: Description, other: Description) -> dict[str, tuple[str, str]]:
    """What differs, or nothing if the two are not near."""
    has_parts = own.parts and other.parts
    if not has_parts and own.model != other.model:
        # A connector's names begin with the architecture, also those of older releases.
        architecture, at, _ = own.model.partition("@")
        is_near = at and other.model.startswith(architecture + at)
        return {"name": (own.model, other.model)} if is_near else {}
    here, there = parts_of(own), parts_of(other)
    names = here | there if has_parts else (_BLOCK_SIZE, _GROUPS)
    pairs = ((name, (here.get(name, ""), there.get(name, ""))) for name in names)
    differences = {name: pair for name, pair in pairs if pair[0] != pair[1]}
    if differences.keys() - {_BLOCK_SIZE, _GROUPS}:
        differences.pop(_GROUPS, None)  # they follow from the rest
    same_weights = "weights" in here and not differences.keys() & {"weights", "architecture"}
    same_name = own.model == other.model or (own.title and own.title == other.title)
    if not (same_name or same_weights or len(differences) <= 1):
        return {}
    return differences or {"identity": (own.key[:16], other.key[:16])}
