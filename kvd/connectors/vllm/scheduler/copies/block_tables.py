"""Turns ranges of tokens into copies, by vLLM's block tables. Pure: it holds and frees nothing."""

from collections.abc import Sequence
from typing import Any

from kvd.connectors.vllm.messages import Copy, Plan, Table

# Stands in a load for a page that it must not write: the caller finds a spare one.
SPARE = -1

Blocks = Sequence[Sequence[Any]]  # for each table, a request's `KVCacheBlock`s


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _first_needed(table: Table, end: int) -> int:
    """The first block of the table that the token at `end` attends to."""
    return max(end - (table.window - 1), 0) // table.span if table.window else 0


def saves(plan: Plan, blocks: Blocks, keys: list[bytes], first: int, end: int) -> list[Copy]:
    """The attention copies from key `first` up to token `end`, which `keys` reach."""
    size = plan.model.block_tokens
    copies: list[Copy] = []
    for number, table in plan.tables.items():
        if table.state:
            continue
        run = None
        for index in range(first, len(keys)):
            stop = min((index + 1) * size, end)
            start, last = index * size // table.span, ceil_div(stop, table.span)
            row = blocks[number]
            # A window drops old pages. They may be missing where nothing that resumes here looks.
            if any(block.is_null for block in row[max(start, _first_needed(table, stop)) : last]):
                run = None
                continue
            if run is None or stop % size:
                run = Copy(number, [], [], stop % size or None)
                copies.append(run)
            run.keys.append(keys[index])
            run.blocks.extend(block.block_id for block in row[start:last])
    return copies


def states(plan: Plan, blocks: Blocks, key: bytes, end: int) -> list[Copy]:
    """The copies of the running state of a request that stands at token `end`."""
    return [
        Copy(number, [key], [blocks[number][(end - 1) // table.span].block_id])
        for number, table in plan.tables.items()
        if table.state
    ]


def loads(plan: Plan, blocks: Blocks, keys: list[bytes], start: int, end: int) -> list[Copy]:
    """The copies that bring tokens `start` to `end`. `keys` are those of the first `end` tokens.

    A key moves whole, but its first pages may be ones that the engine has already and shares with
    other requests, or that a window has dropped. Those are `SPARE`.
    """
    size = plan.model.block_tokens
    copies = states(plan, blocks, keys[-1], end)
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
