"""Every route copies what the oracle says, on host memory. The kernel is the real one."""

import mmap
import random

import numpy as np
import pytest
import torch

import kvd
from tests import oracle
from tests.copy.cuda.on_host import HostPool


def round_trip(pool, writers, readers, tokens, seed=0, movers=None):
    spec = writers[0].spec
    kv = oracle.whole_kv(
        len(spec.layers), tokens, spec.kv_heads, spec.head_dim, spec.dtype, spec.planes, seed
    )
    for index, worker in enumerate(writers):
        pages = worker.pick_pages(tokens, index)
        worker.fill(kv, pages)
        pool.mover = next(movers) if movers else pool.mover
        pool.put(worker, pages, tokens)
    for index, worker in enumerate(readers):
        pages = worker.pick_pages(tokens, 100 + index)
        pool.mover = next(movers) if movers else pool.mover
        pool.get(worker, pages, tokens)
        assert worker.holds(kv, pages)


def drawn(seed, mover, buffer_sizes):
    rng = random.Random(seed)
    model = oracle.draw_model(rng, "drawn")
    sizes = rng.choice(buffer_sizes), rng.choice([1000, 4096, 1 << 20])
    pool = HostPool(mover, rng.choice(["auto", "auto", "HND", "NHD"]), rng.random() < 0.7, *sizes)
    pool.long_run = rng.choice([1, 256, 32 << 10])  # or pieces this small would all be bounced
    writers, readers = (oracle.draw_deployment(rng, model, memories=["cpu"]) for _ in range(2))
    return pool, writers, readers, rng.randint(1, 3 * model.block_tokens)


@pytest.mark.parametrize("seed", range(50))
def test_dma_between_any_two_deployments(seed):
    round_trip(*drawn(seed, "dma", [200, 5000, 1 << 20]), seed)


@pytest.mark.parametrize("seed", range(100, 120))
def test_the_kernel_between_any_two_deployments(seed):
    pool, writers, readers, tokens = drawn(seed, "kernel", [3000, 1 << 20])
    # The interpreter is slow, so it serves one rank. DMA serves the rest, and is its witness.
    ranks = len(writers) + len(readers)
    chosen = random.Random(seed).randrange(ranks)
    movers = ("kernel" if rank == chosen else "dma" for rank in range(ranks))
    round_trip(pool, writers, readers, tokens, seed, movers)


@pytest.mark.parametrize(
    ("dtype", "head_dim"),
    [(torch.uint8, 37), (torch.half, 37), (torch.float, 37), (torch.half, 256)],
)
def test_the_kernel_with_each_word_size_and_rows_of_several_tiles(dtype, head_dim):
    model = kvd.Model("m", block_tokens=16, layers=1, kv_heads=2, head_dim=head_dim, dtype=dtype)
    writer, reader = (oracle.Worker(model, layout, memory="cpu") for layout in ("KBNHD", "BHNKD"))
    round_trip(HostPool("kernel"), [writer], [reader], 16)


@pytest.mark.parametrize("pinned", [True, False])
def test_no_copy_spans_two_allocations_that_happen_to_be_neighbours(pinned):
    model = kvd.Model("m", block_tokens=4, layers=3, kv_heads=2, head_dim=8, dtype=torch.int32)
    pool, tensors = HostPool("dma", pinned=pinned), torch.zeros(3, 1, 2, 2, 4, 8, dtype=torch.int32)
    worker = oracle.Worker(model, "BHKND", page_count=1, memory="cpu")
    worker.tensors = list(tensors)
    pool.put(worker, [0], 4)
    assert pool.entries == 1
    pool.allocations = np.array([tensor.data_ptr() for tensor in tensors])
    pool.put(worker, [0], 4)
    assert pool.entries == 1 + 3


@pytest.mark.parametrize("mover", ["dma", "kernel"])
@pytest.mark.parametrize("layout", ["BKNHD", "KBNHD", "HBKND"])
def test_offsets_past_4_gib(mover, layout):
    """Guards against 32-bit products, of a page number or of a loop's index."""
    model = kvd.Model("m", block_tokens=4, layers=1, kv_heads=4, head_dim=8, dtype=torch.int32)
    kv, pool, pages = oracle.whole_kv(1, 8, 4, 8), HostPool(mover), [3, 2]
    writer, reader = (oracle.Worker(model, layout, page_count=4, memory="cpu") for _ in range(2))
    writer.fill(kv, pages)
    near = [spread(worker) for worker in (writer, reader)][1]
    pool.put(writer, pages, 8)
    pool.get(reader, pages, 8)
    near.copy_(reader.tensors[0])
    assert reader.holds(kv, pages)


def spread(worker):
    """Give the worker a copy of its tensor with an outer stride of 5 GiB. Returns the original."""
    (tensor,) = worker.tensors
    memory = mmap.mmap(-1, len(tensor) * (5 << 30), mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    strides = ((5 << 30) // tensor.itemsize, *tensor.stride()[1:])
    far = torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, strides)
    worker.tensors = [far.copy_(tensor)]
    return tensor


@pytest.mark.parametrize(
    ("layout", "tp", "order", "mover", "route", "entries"),
    [
        ("KBNHD", 1, "HND", "auto", "dma-bounce", 8),
        ("BKNHD", 2, "HND", "auto", "dma-bounce", 4),  # K and V are neighbours
        ("BLKNHD", 1, "HND", "auto", "dma-bounce", 2),  # and so are the layers
        ("KBNHD", 1, "NHD", "auto", "dma", 8),
        ("BHKND", 1, "HND", "auto", "dma", 4),
        ("BLHKND", 1, "HND", "auto", "dma", 2),
        ("KBNHD", 2, "HND", "auto", "kernel", 2),
        ("KBNHD", 8, "HND", "auto", "kernel-bounce", 1),  # slots of 16 KiB
        ("KBNHD", 8, "HND", "dma", "dma", 8),
        ("KBNHD", 1, "HND", "kernel", "kernel", 2),
    ],
)
def test_the_run_length_chooses_the_route(layout, tp, order, mover, route, entries):
    """Two keys of two layers of Llama's pages, and at most so many DMA entries for them."""
    model = kvd.Model("m", block_tokens=16, layers=2, kv_heads=8, head_dim=128, dtype=torch.half)
    worker = oracle.Worker(model, layout, kvd.Shard(tp=(0, tp)), page_count=4, memory="cpu")
    pool = HostPool(mover, order)
    pool._kernel = lambda move, to_pool: None
    pool.put(worker, [3, 1], 32)
    assert pool.routes == {route}
    assert pool.entries <= entries
