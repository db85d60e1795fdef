"""What workers should hold, by plain slicing of one whole tensor. None of it is kvd's code."""

import math
import random
from dataclasses import dataclass, field

import torch

import kvd

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
BLANK = 0x5A  # every byte of a page that nothing has written


def whole_kv(layers, tokens, heads, dim, dtype=torch.float32, planes=2, seed=0):
    """[layer, plane, token, head, dim], as integers. Elements differ as far as the dtype allows."""
    shape = (layers, planes, tokens, heads, dim)
    values = torch.randperm(math.prod(shape), generator=torch.Generator().manual_seed(seed))
    return (values + 1 + seed).to(INTEGERS[dtype.itemsize]).view(shape)


@dataclass
class Worker:
    """One rank's tensors. Everything else in their memory is BLANK, and must stay so."""

    model: kvd.Model
    layout: str = "KBNHD"
    shard: kvd.Shard = field(default_factory=kvd.Shard)
    group: str | None = None
    page_tokens: int | None = None
    page_count: int = 32
    paired: bool = False  # K and V apart, V with its last two axes swapped in memory
    padding: int = 0  # elements after each run of the innermost axis
    memory: str = "shared"  # or a torch device

    def __post_init__(self):
        self.spec = self.model.groups[self.group or "default"]
        self.layers = list(self.shard.layers or self.spec.layers)
        (rank, size), heads = self.shard.tp, self.spec.kv_heads
        if size <= heads:
            self.heads = list(range(rank * heads // size, (rank + 1) * heads // size))
        else:
            self.heads = [rank // (size // heads)]
        self.ranks = self.shard.pcp[1] * self.shard.dcp[1]
        self.rank = self.shard.pcp[0] * self.shard.dcp[1] + self.shard.dcp[0]
        block = 1 if self.spec.state else self.model.block_tokens // self.ranks
        self.page_tokens = self.page_tokens or block
        self.pages_per_key = block // self.page_tokens
        self.buffers, self.views = self._allocate(self._empty)
        typed = [[view.view(self.spec.dtype) for view in entry] for entry in self.views]
        tensors = [tuple(entry) if self.paired else entry[0] for entry in typed]
        self.tensors = tensors[0] if "L" in self.layout else tensors

    def attach(self, client):
        self.cache = client.attach(
            self.model, self.tensors, layout=self.layout, shard=self.shard, group=self.group
        )
        return self.cache

    def own_tokens(self, count):
        return [t for t in range(count) if t // self.shard.interleave % self.ranks == self.rank]

    def pick_pages(self, tokens, seed=0):
        """Scattered pages, as many as this rank needs for that many of the model's tokens."""
        needed = -(-len(self.own_tokens(tokens)) // self.page_tokens)
        return random.Random(seed).sample(range(self.page_count), needed)

    def fill(self, kv, pages, layers=None):
        """Write this rank's part of `kv` to `pages`. Its layers are the group's, in their order."""
        self._write(self.views, kv, pages, layers)

    def holds(self, kv, pages, layers=None):
        """Whether the memory has just what `fill` would write to a blank one."""
        buffers, views = self._allocate(lambda size: torch.empty(size, dtype=torch.uint8))
        self._write(views, kv, pages, layers)
        return all(torch.equal(a.cpu(), b) for a, b in zip(self.buffers, buffers, strict=True))

    def blank(self):
        for buffer in self.buffers:
            buffer.fill_(BLANK)

    def is_blank(self):
        return all(bool((buffer == BLANK).all()) for buffer in self.buffers)

    def _empty(self, size):
        if self.memory == "shared":
            return kvd.shared_empty((size,), dtype=torch.uint8)
        return torch.empty(size, dtype=torch.uint8, device=self.memory)

    def _allocate(self, empty):
        sizes = {
            "L": len(self.layers),
            "B": self.page_count,
            "K": self.spec.planes,
            "N": self.page_tokens,
            "H": len(self.heads),
            "D": self.spec.head_dim,
        }
        item = self.spec.dtype.itemsize
        buffers, views = [], []
        for _ in range(1 if "L" in self.layout else len(self.layers)):
            views.append([])
            for swapped in range(1 + self.paired):
                shape = [sizes[letter] for letter in self.layout]
                shape[-2:] = shape[:-3:-1] if swapped else shape[-2:]
                padded = [*shape[:-1], shape[-1] + self.padding]
                buffers.append(empty(math.prod(padded) * item).fill_(BLANK))
                view = buffers[-1].view(INTEGERS[item]).view(padded)[..., : shape[-1]]
                views[-1].append(view.transpose(-1, -2) if swapped else view)
        return buffers, views

    def _write(self, views, kv, pages, layers):
        tokens = list(range(kv.shape[2])) if self.spec.state else self.own_tokens(kv.shape[2])
        page = [pages[i // self.page_tokens] for i in range(len(tokens))]
        place = [i % self.page_tokens for i in range(len(tokens))]
        letters = self.layout + "".join(c for c in "LKNH" if c not in self.layout)
        for index, layer in enumerate(self.layers):
            if layers is not None and layer not in layers:
                continue
            for plane in range(self.spec.planes):
                view = views[0 if "L" in self.layout else index][plane if self.paired else 0]
                view = view[(..., *[None] * (6 - view.dim()))]
                view = view.permute([letters.index(c) for c in "LKBNHD"])
                view = view[index if "L" in self.layout else 0, 0 if self.paired else plane]
                part = kv[self.spec.layers.index(layer), plane][tokens][:, self.heads]
                view[page, place] = part.to(view.device)


def deployment(model, tp=1, stages=(None,), dcp=1, pcp=1, interleave=1, **worker):
    """Every rank of an engine."""
    return [
        Worker(model, shard=kvd.Shard((t, tp), layers, (d, dcp), (p, pcp), interleave), **worker)
        for layers in stages
        for t in range(tp)
        for p in range(pcp)
        for d in range(dcp)
    ]


def keys_and_tail(model, tokens, salt=b""):
    keys = model.keys(list(range(tokens)), salt=salt, partial=True)
    return keys, tokens % model.block_tokens or None


def put_all(client, workers, kv, salt=b""):
    """Every rank stores its part of `kv`, all at once. Returns the keys."""
    keys, tail = keys_and_tail(workers[0].model, kv.shape[2], salt)
    futures = []
    for seed, worker in enumerate(workers):
        pages = worker.pick_pages(kv.shape[2], seed)
        worker.fill(kv, pages)
        futures.append(worker.attach(client).put(keys, pages, tail=tail))
    for worker, future in zip(workers, futures, strict=True):
        future.result(60)
        worker.cache.close()
    return keys


def all_read(client, workers, kv, salt=b""):
    """Whether every rank gets its part of `kv`, and nothing else changes."""
    keys, tail = keys_and_tail(workers[0].model, kv.shape[2], salt)
    for seed, worker in enumerate(workers):
        pages = worker.pick_pages(kv.shape[2], 100 + seed)
        worker.blank()
        with worker.attach(client) as cache:
            cache.get(keys, pages, tail=tail).result(60)
        if not worker.holds(kv, pages):
            return False
    return True


def draw_model(rng, name):
    return kvd.Model(
        name,
        block_tokens=rng.choice([4, 12, 16, 24]),
        layers=rng.sample(range(9), rng.randint(1, 4)),
        kv_heads=rng.choice([1, 2, 4, 6]),
        head_dim=rng.choice([1, 3, 17, 32, 64]),
        dtype=rng.choice([torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]),
        planes=rng.choice([1, 2, 2]),
    )


def draw_deployment(rng, model, blocks=4, memories=("shared", "shared", "cpu")):
    """Any mix of splits, page size and layout, with room for `blocks` blocks."""
    spec, block = model.groups["default"], model.block_tokens
    while True:
        tp = rng.choice(
            [n for n in (1, 2, 3, 4) if max(n, spec.kv_heads) % min(n, spec.kv_heads) == 0]
        )
        dcp, pcp, interleave = (
            rng.choice([1, 1, 2, 3]),
            rng.choice([1, 1, 2]),
            rng.choice([1, 2, 4]),
        )
        if block % (dcp * pcp * interleave) == 0 and tp * dcp * pcp <= 6:
            break
    layers = rng.sample(spec.layers, len(spec.layers))
    cut = rng.randint(0, len(layers) - 1)
    own = block // (dcp * pcp)
    page_tokens = rng.choice([n for n in range(1, own + 1) if own % n == 0])
    paired = spec.planes == 2 and rng.random() < 0.25
    letters = list("BNH" + "L" * (rng.random() < 0.3))
    letters += "K" * (not paired and (spec.planes == 2 or rng.random() < 0.5))
    rng.shuffle(letters)
    letters.insert(len(letters) if rng.random() < 0.8 else rng.randint(0, len(letters)), "D")
    return deployment(
        model,
        tp,
        [layers[:cut], layers[cut:]] if cut else [layers],
        dcp,
        pcp,
        interleave,
        layout="".join(letters),
        page_tokens=page_tokens,
        page_count=blocks * own // page_tokens + 3,
        paired=paired,
        padding=rng.choice([0, 0, 0, 1, 32]),
        memory=rng.choice(memories),
    )
