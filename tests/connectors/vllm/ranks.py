"""The connector's worker half on CPU tensors that lie as a GPU back end's pages do.

Values come from `truth`, in the model's own coordinates. `slots` places them by the rule of
vLLM's block table kernel, and shares no code with kvd.
"""

from types import SimpleNamespace

import torch

from kvd.connectors.vllm.messages import Copy, Load, Rank, Step
from kvd.connectors.vllm.plan import make_plan
from kvd.connectors.vllm.settings import Settings
from kvd.connectors.vllm.worker.pages import Position, read_pages
from kvd.connectors.vllm.worker.worker import Worker
from tests.daemons import wait_until

BLOCKS = 40
TOKENS = 2 * 128 + 37  # two keys and a tail


def truth(layer, heads, row):
    """[token, head, row], with no two elements alike in all the model."""
    count = TOKENS * heads * row
    return (torch.arange(count) + layer * count + 1).view(TOKENS, heads, row).float()


class FakeRank:
    """`tensors` are [B, H, N, C] by layer name, and `numbers` their layers in the model."""

    def __init__(self, group, tensors, backend, numbers, heads, tp=(0, 1), dcp=(0, 1), turn=1):
        self.tensors, self.numbers, self.block_size = tensors, numbers, group.block_size
        self.position = Position(tp, dcp, turn, kv_heads=heads, layers=4)
        layers = dict.fromkeys(tensors, SimpleNamespace(get_attn_backend=lambda: backend))
        self.pages = read_pages([group], tensors, layers, self.position)
        count = -(-TOKENS // (group.block_size * dcp[1]))
        self.table = [(7 * index + 3) % BLOCKS for index in range(count)]

    def slots(self):
        """For each token of this rank: its index, and its page and row in the tensors."""
        (rank, ranks), turn = self.position.dcp, self.position.interleave
        page_tokens = next(iter(self.tensors.values())).shape[2]
        for token in range(TOKENS):
            block, offset = divmod(token, self.block_size * ranks)
            if offset // turn % ranks == rank:
                local = offset // (turn * ranks) * turn + offset % turn
                yield token, *divmod(self.table[block] * self.block_size + local, page_tokens)

    def layers(self):
        tokens, pages, rows = map(list, zip(*self.slots(), strict=True))
        (rank, ranks), heads = self.position.tp, self.position.kv_heads
        for number, tensor in zip(self.numbers, self.tensors.values(), strict=True):
            first = rank * heads // ranks
            values = truth(number, heads, tensor.shape[3])[tokens, first : first + tensor.shape[1]]
            yield tensor.transpose(1, 2), (pages, rows), values

    def fill(self):
        for tensor, index, values in self.layers():
            tensor[index] = values

    def check(self):
        for tensor, index, values in self.layers():
            assert torch.equal(tensor[index], values)
            assert tensor.count_nonzero() == values.numel()  # and nothing else was written


def copy(verb, ranks, socket, name):
    """Has each rank of one engine save or load the tokens. Returns the engine's model."""
    settings = Settings(socket)
    described = [
        Rank(n, settings.node(), [p.part for p in r.pages], {}) for n, r in enumerate(ranks)
    ]
    plan = make_plan(name, described, settings, True)
    keys = plan.model.keys(range(TOKENS), partial=True)
    for number, rank in enumerate(ranks):
        worker = Worker(settings, number, rank.pages, zeroes=False)
        copies = [Copy(0, keys, rank.table, TOKENS % 128)]
        if verb == "save":
            rank.fill()
            worker.start_loads(Step(plan))
            worker.start_saves(Step(saves={0: copies}))
            assert wait_until(worker.report).saves == [(0, True)]
        else:
            worker.start_loads(Step(plan, loads={"r": Load(copies, rank.table)}))
            assert wait_until(worker.ended_loads) == {"r": []}
            rank.check()
        worker.detach()
        worker.close()
    return plan.model
