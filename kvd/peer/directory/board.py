"""The directory's list of clears, and each node's word on those that it has done.

Nothing that the server returns is believed unchecked.
"""

from contextlib import suppress
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from kvd.peer.clearing.stamps import MAX_STAMP, Scope, Stamps, latest, scope_from
from kvd.peer.directory.hints import living_nodes
from kvd.peer.directory.script import PREFIX
from kvd.peer.directory.server import Server

_KEYS = [PREFIX + b"{clears}stamps", PREFIX + b"{clears}nodes"]
_SCRIPT = """
-- A node's entry: its deadline in ten digits, then its outcomes.
local stamps, nodes, now = KEYS[1], KEYS[2], tonumber(redis.call('TIME')[1])
if ARGV[1] == 'survey' then return {now, redis.call('HGETALL', nodes)} end
local node, lease, ttl, outcomes = unpack(ARGV, 2, 5)
if redis.call('HSET', nodes, node, string.format('%010d', now + lease) .. outcomes) == 1 then
  local others = redis.call('HRANDFIELD', nodes, 16, 'WITHVALUES')
  for i = 2, #others, 2 do
    local deadline = tonumber(string.sub(others[i], 1, 10)) or 0
    if deadline < now - ttl then redis.call('HDEL', nodes, others[i - 1]) end
  end
end
redis.call('EXPIRE', nodes, ttl)
-- A stamp raises its scope's. A negative one forgets the scope, unless it has risen since.
for i = 6, #ARGV, 2 do
  local stamp, old = tonumber(ARGV[i + 1]), tonumber(redis.call('HGET', stamps, ARGV[i])) or 0
  if stamp > old or old >= 2 ^ 53 then redis.call('HSET', stamps, ARGV[i], ARGV[i + 1]) end
  if stamp == -old then redis.call('HDEL', stamps, ARGV[i]) end
end
return redis.call('HGETALL', stamps)
"""

_Count = Annotated[int, Field(ge=0, lt=1 << 48)]


class Outcome(NamedTuple):
    """What a node did about one clear."""

    stamp: int
    blocks: _Count = 0
    disk_blocks: _Count = 0
    problem: str = ""


class Entry(NamedTuple):
    """A node, as the directory knows it."""

    is_up: bool
    outcomes: dict[Scope, Outcome] | None  # None if its release knows no clears


_OUTCOMES = TypeAdapter(list[tuple[Scope, Outcome]])


async def check_in(
    server: Server, node: str, lease: int, ttl: int, outcomes: dict[Scope, Outcome], known: Stamps
) -> Stamps:
    """List a node as up for `lease` seconds. Returns all clears, which the directory then has."""
    entry = ("check_in", node, lease, ttl, _OUTCOMES.dump_json(list(outcomes.items())))
    listed = _stamps_from(await server.evaluate(_SCRIPT, _KEYS, entry))
    stamps = latest(listed, known)
    changes = {scope: -stamp for scope, stamp in listed.items() if scope not in stamps}
    changes |= {scope: stamp for scope, stamp in stamps.items() if stamp != listed.get(scope)}
    if changes:
        words = [word for scope, stamp in changes.items() for word in (scope.text(), stamp)]
        await server.evaluate(_SCRIPT, _KEYS, (*entry, *words))
    return stamps


async def survey(server: Server, ttl: int) -> dict[str, Entry]:
    """Each node that was up in the last `ttl` seconds, by its name."""
    now, fields = await server.evaluate(_SCRIPT, _KEYS, ["survey"])
    nodes = {}
    for name, entry in zip(fields[::2], fields[1::2], strict=True):
        with suppress(ValueError):
            if (deadline := int(entry[:10])) >= now - ttl:
                outcomes = dict(_OUTCOMES.validate_json(entry[10:]))
                nodes[name.decode()] = Entry(deadline >= now, outcomes)
    for address in await living_nodes(server, now):
        nodes.setdefault(address, Entry(True, None))
    return nodes


def _stamps_from(fields: list[bytes]) -> Stamps:
    stamps = {}
    for text, number in zip(fields[::2], fields[1::2], strict=True):
        with suppress(ValueError):
            if 0 < int(number) < MAX_STAMP:
                stamps[scope_from(text)] = int(number)
    return stamps
