"""An engine that puts, gets and pulls at random, and checks every byte that it reads."""

import random
from collections import Counter
from concurrent.futures import wait
from contextlib import ExitStack

import torch

import kvd
from tests import oracle

MODELS = [
    kvd.Model("gqa", block_tokens=16, layers=3, kv_heads=4, head_dim=64, dtype=torch.float32),
    kvd.Model(
        "mla", block_tokens=24, layers=2, kv_heads=1, head_dim=72, dtype=torch.float32, planes=1
    ),
]
BLOCKS, PROMPTS = 6, 60
TENANTS = "", "red", "blue"
HUNG_SECONDS = 120  # far longer than any pause
EXPECTED = (kvd.Miss, kvd.PoolFull, kvd.PullFailed, kvd.Unavailable)
COUNTS = (
    "puts",
    "blocks checked",
    "hand-offs",
    "directory pulls",
    "tickets kept apart",
    "failed calls",
)


def outcome(future):
    assert wait([future], HUNG_SECONDS).done, "a future hangs"
    return future.result()


def tokens_of(model, number):
    return random.Random(number).randint(1, BLOCKS * model.block_tokens)


def keys_of(model, number, tenant):
    """Tenants have most keys in common. The others show in events whose they are."""
    salt = bytes([number]) + tenant.encode() * (number % 4 == 0)
    return oracle.keys_and_tail(model, tokens_of(model, number), salt=salt)


class Prompt:
    """Its KV follows from its number and its tenant, so any process can check it."""

    def __init__(self, model, number, tenant):
        spec, seed = model.groups["default"], number + PROMPTS * TENANTS.index(tenant)
        self.number, self.tokens = number, tokens_of(model, number)
        self.keys, self.tail = keys_of(model, number, tenant)
        shape = (len(spec.layers), self.tokens, spec.kv_heads, spec.head_dim)
        self.kv = oracle.whole_kv(*shape, spec.dtype, spec.planes, seed=seed)


class Engine:
    """`other` is the tenant's client on another node, and `stranger` another tenant's."""

    def __init__(self, rng, tenant, home, other, stranger):
        self.rng, self.tenant = rng, tenant
        self.home, self.other, self.stranger = home, other, stranger
        self.model = rng.choice(MODELS)
        self.ranks = oracle.draw_deployment(rng, self.model, BLOCKS)
        self.counts = Counter()
        for rank in self.ranks:
            rank.attach(home)

    def step(self):
        action = self.rng.choice(
            [self.put, self.get, self.hand_off, self.find] * 3 + [self.retain, self.mix_up]
        )
        try:
            action(Prompt(self.model, self.rng.randrange(PROMPTS), self.tenant))
        except EXPECTED:
            self.counts["failed calls"] += 1

    def put(self, prompt):
        futures, by_layer = [], self.rng.random() < 0.3
        for rank in self.ranks:
            pages = rank.pick_pages(prompt.tokens, self.rng.random())
            rank.fill(prompt.kv, pages)
            for layers in [[layer] for layer in rank.layers] if by_layer else [None]:
                futures.append(rank.cache.put(prompt.keys, pages, layers=layers, tail=prompt.tail))
        assert not wait(futures, HUNG_SECONDS).not_done, "a future hangs"
        # The pages are the engine's again. If the daemon still read them, it would store this.
        for rank in self.ranks:
            rank.blank()
        for future in futures:
            future.result()
        self.counts["puts"] += 1

    def get(self, prompt, ranks=None):
        for rank in ranks or self.ranks:
            pages, loaded = rank.pick_pages(prompt.tokens, self.rng.random()), len(prompt.keys)
            rank.blank()
            try:
                outcome(rank.cache.get(prompt.keys, pages, tail=prompt.tail))
            except kvd.Miss as miss:
                loaded = miss.loaded
            expected = prompt.kv[:, :, : loaded * self.model.block_tokens]
            assert rank.holds(expected, pages), f"wrong bytes in {rank.shard}, {rank.layout}"
            self.counts["blocks checked"] += loaded

    def hand_off(self, prompt):
        """Lease, put and pull at once, then read on the other node."""
        reader = oracle.Worker(self.model, shard=self.ranks[0].shard, page_count=BLOCKS)
        with self.home.lease(self.model, prompt.keys, ttl=3, pending=True) as lease:
            pull = self.other.pull(self.model, prompt.keys, lease.ticket, shard=reader.shard)
            self.put(prompt)
            with outcome(pull), reader.attach(self.other):
                self.get(prompt, [reader])
        self.counts["hand-offs"] += 1

    def find(self, prompt):
        local = self.home.lookup(self.model, prompt.keys)
        with outcome(self.home.pull(self.model, prompt.keys)) as lease:
            self.counts["directory pulls"] += lease.count > local
            self.get(prompt)

    def retain(self, prompt):
        self.home.retain(self.model, prompt.keys, str(prompt.number), ttl=3)

    def mix_up(self, prompt):
        """A ticket reaches the wrong tenant."""
        with self.home.lease(self.model, prompt.keys, ttl=3) as lease:
            pull = self.stranger.pull(self.model, prompt.keys, lease.ticket)
            assert wait([pull], HUNG_SECONDS).done, "a future hangs"
        assert isinstance(pull.exception(), EXPECTED), "a ticket has served another tenant"
        self.counts["tickets kept apart"] += 1


def work(seed, sockets, stop, counts):
    """One engine after another, until `stop` is set. Any surprise ends the process with 1."""
    torch.set_num_threads(1)
    rng = random.Random(seed)
    while not stop.value:
        try:
            with ExitStack() as stack:
                (home, other), (tenant, stranger) = rng.sample(sockets, 2), rng.sample(TENANTS, 2)
                paths = home[tenant], other[tenant], rng.choice(sockets)[stranger]
                engine = Engine(rng, tenant, *(stack.enter_context(kvd.connect(p)) for p in paths))
                for _ in range(40):
                    if stop.value:
                        return
                    engine.step()
                    for index, name in enumerate(COUNTS):
                        counts[index] += engine.counts.pop(name, 0)
        except kvd.Unavailable:
            continue
