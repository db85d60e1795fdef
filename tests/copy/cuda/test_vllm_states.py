"""vLLM's recurrent state, through a daemon and its driver: the right bytes, and the routes."""

import pytest
import torch

import kvd

# One layer of Qwen3-Next: the heads of q, k and v, and the last tokens that its convolution keeps.
HEADS, DIM, ROWS = (16, 16, 32), 128, 3


class Rank:
    """A rank's pages, and the views of them that the connector attaches."""

    def __init__(self, order, rank, size):
        self.tp = rank, size
        counts = [heads // size for heads in HEADS]
        widths = [sum(counts) * DIM * ROWS, counts[2] * DIM * DIM]
        self.pages = kvd.shared_empty((3, sum(widths)), dtype=torch.int16).zero_()
        conv, recurrent = self.pages.split(widths, 1)
        if order == "SD":
            rows = [row.split(counts, 1) for row in conv.view(3, ROWS, -1, DIM).unbind(1)]
        else:
            rows = [conv.view(3, -1, DIM * ROWS).split(counts, 1)]
        self.views = {
            "qk": [row[:2] for row in rows],
            "v": [row[2] for row in rows],
            "recurrent": [recurrent.view(3, counts[2], -1)],
        }

    def parts(self, page):
        """Each view of the page, with what it should hold of one whole state."""
        views = [*sum(self.views["qk"], ()), *self.views["v"], *self.views["recurrent"]]
        for seed, view in enumerate(views):
            _, heads, dim = view.shape
            random = torch.Generator().manual_seed(seed)
            whole = torch.randint(1 << 15, (heads * self.tp[1], dim), generator=random)
            yield view[page], whole.chunk(self.tp[1])[self.tp[0]].short()


def model_of(name, order):
    layers, dim = (ROWS, DIM) if order == "SD" else (1, DIM * ROWS)
    common = {"dtype": torch.int16, "state": True}
    groups = {
        "qk": kvd.Group(layers=layers, kv_heads=16, head_dim=dim, **common),
        "v": kvd.Group(layers=layers, kv_heads=32, head_dim=dim, planes=1, **common),
        "recurrent": kvd.Group(layers=1, kv_heads=32, head_dim=DIM * DIM, planes=1, **common),
    }
    return kvd.Model(name, block_tokens=544, groups=groups)


@pytest.mark.parametrize(
    ("order", "path"), [("SD", "cuda-vmm"), ("DS", "cuda-ipc"), ("SD", "staged")]
)
def test_only_the_convolution_leaves_plain_dma(cuda_daemon, cuda_client, gpu, name, order, path):
    gpu.use(path)
    model, routes = model_of(name, order), {}

    def copy(verb, rank, page):
        for group, views in rank.views.items():
            shard = kvd.Shard(tp=rank.tp)
            cache = cuda_client.attach(model, views, layout="BHD", shard=shard, group=group)
            assert cache.path == path
            if path != "staged":
                cuda_daemon.wait_pinned()
            before = cuda_daemon.moved()
            getattr(cache, verb)([b"key"], [page]).result(60)
            taken = dict(cuda_daemon.moved().items() - before.items())
            routes.setdefault(group, set()).update(taken)
            cache.close()

    for rank in Rank(order, 0, 2), Rank(order, 1, 2):
        for view, expected in rank.parts(2):
            view.copy_(expected)
        copy("put", rank, 2)
    for rank in Rank(order, 0, 1), Rank(order, 5, 8):
        copy("get", rank, 1)
        assert all(torch.equal(*pair) for pair in rank.parts(1))
        assert not rank.pages[::2].any()
    if path != "staged":
        assert routes.pop("recurrent") == {"dma"}
        assert all(taken and taken <= {"kernel", "kernel-bounce"} for taken in routes.values())
