"""Turns ranges of tokens into copies, by vLLM's block tables. Pure: it holds and frees nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvd.connectors.vllm.messages import Copy, Plan, Rule, Table

# Stands in a load for a page that it must not write: the caller finds a spare one.
SPARE = -1
NULL = 0  # vLLM's page for those that a request does not have

Blocks = Sequence[Sequence[Any]]  # for each table, a request's `KVCacheBlock`s


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _first_needed(table: Table, end: int) -> int:
    """The first block of the table that the token at `end` attends to."""
    if not table.window:
        return 0
    first = end - end % table.window if table.rule is Rule.CHUNK else end - (table.window - 1)
    return max(first, 0) // table.span


def saves(
    plan: Plan, blocks: Blocks, keys: list[bytes], first: int, end: int, dense: range
) -> list[Copy]:
    """The copies of pages from key `first` up to token `end`, which `keys` reach.

    A table that skips keys skips none of the `dense` ones.
    """
    copies: list[Copy] = []
    for number, table in plan.tables.items():
        if not table.state:
            indices = (
                i for i in range(first, len(keys)) if (i + 1) % table.every == 0 or i in dense
            )
            copies += _runs(plan, number, blocks[number], keys, indices, end)
    return copies


def _runs(
    plan: Plan, number: int, row: Sequence[Any], keys: list[bytes], indices: Iterable[int], end: int
) -> list[Copy]:
    """One table's copies of those keys that it has pages for. Neighbours share a copy."""
    size, table = plan.model.block_tokens, plan.tables[number]
    copies: list[Copy] = []
    following = None
    for index in indices:
        stop = min((index + 1) * size, end)
        start, last = index * size // table.span, ceil_div(stop, table.span)
        # A window drops old pages. They may be missing where nothing that resumes here looks.
        if any(block.is_null for block in row[max(start, _first_needed(table, stop)) : last]):
            continue
        if index != following or stop % size:
            copies.append(Copy(number, [], [], stop % size or None))
        copies[-1].keys.append(keys[index])
        copies[-1].blocks.extend(block.block_id for block in row[start:last])
        following = index + 1
    return copies


def states(
    plan: Plan, blocks: Blocks, key: bytes, end: int, handoff: bool, absent: int
) -> list[Copy]:
    """The copies of the running state of a request that stands at token `end`.

    A `handoff` adds its rings and replayed windows. A page that it lacks is given as `absent`.
    """
    copies = []
    for number, table in plan.tables.items():
        if table.state and (handoff or table.is_reused):
            row, stop = blocks[number], ceil_div(end, table.span)
            ids = [b.block_id for b in row[max(stop - table.pages, 0) : stop] if not b.is_null]
            copies.append(Copy(number, [key], [absent] * (table.pages - len(ids)) + ids))
    return copies


def loads(
    plan: Plan, blocks: Blocks, keys: list[bytes], start: int, end: int, handoff: bool
) -> list[Copy]:
    """The copies that bring tokens `start` to `end`. `keys` are those of the first `end` tokens.

    A key moves whole, but its first pages may be ones that the engine has already and shares with
    other requests, or that a window has dropped. Those are `SPARE`.
    """
    size = plan.model.block_tokens
    copies = states(plan, blocks, keys[-1], end, handoff, SPARE)
    for number, table in plan.tables.items():
        if table.state:
            continue
        row, last = blocks[number], ceil_div(end, table.span)
        wanted = [i for i in range(start // table.span, last) if not row[i].is_null]
        if wanted:
            first_key = wanted[0] * table.span // size
            ids = [SPARE] * (wanted[0] - first_key * size // table.span)
            ids += [row[index].block_id for index in wanted]
            copies.append(Copy(number, keys[first_key:], ids, end % size or None))
    return copies


def on_host(plan: Plan, blocks: Blocks, first: int, end: int) -> int:
    """The key, from `first` to `end`, up to which the pages on the host are written.

    vLLM gives such a page its hash only then.
    """
    size = plan.model.block_tokens
    for number, table in plan.tables.items():
        if table.rule is Rule.HOST:
            count, row = size // table.span, blocks[number]
            late = (i for i in range(first * count, end * count) if row[i].block_hash is None)
            end = next(late, end * count) // count
    return end


def back_whole_keys(plan: Plan, manager: Any) -> None:
    """Has a drafter's window keep pages for all the keys that a hit on the prompt's end needs.

    vLLM gives it pages only for the last window of each step. That begins inside a key, and such a
    hit ends up to a key earlier.
    """
    for number, table in plan.tables.items():
        if table.rule is Rule.DRAFT:
            tables = manager.coordinator.single_type_managers
            tables[number].tail_tokens += 2 * plan.model.block_tokens
