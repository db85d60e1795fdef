"""What is announced adds up to what a lookup finds. A block here has two of an engine's."""

import hashlib
import random
from contextlib import closing

import pytest

import kvd
from kvd.connectors.common import announcer
from kvd.connectors.common.announcer import Announcer
from tests.blocks import group_of, model_of, put
from tests.connectors.routers import MEDIA, Index, LossyWatches
from tests.daemons import Daemon, wait_until

HYBRID = {"full": group_of(0), "window": group_of(1, window=2), "state": group_of(2, state=True)}


class Prompt:
    """An engine's hash is the text so far."""

    def __init__(self, text):
        self.text, self.count = text, len(text) // 2
        self.keys = [hashlib.sha256(self.hashes(i)[1].encode()).digest() for i in range(self.count)]

    def hashes(self, index):
        return self.text[: 2 * index + 1], self.text[: 2 * index + 2]

    def content(self, index):
        return self.text[2 * index : 2 * index + 2]


class Router(Index):
    def __init__(self, daemon, model, groups=None):
        super().__init__()
        self.announcer = Announcer(
            daemon.socket, 60, model, groups or list(model.groups), lambda: None
        )
        self.close = self.announcer.close

    def use(self, *prompts):
        for prompt in prompts:
            self.announcer.use(prompt.keys, prompt)

    def step(self):
        runs, withdrawn = self.announcer.take()
        for run in runs:
            hashes = [name for block in run.blocks for name in block.hashes]
            text = "".join(block.content for block in run.blocks)
            self.store(MEDIA[run.tier], run.parent, hashes[run.known :], text[run.known :])
        for medium, hashes in zip(MEDIA, withdrawn, strict=True):
            self.remove(medium, hashes)

    def comes_to_hold(self, *texts):
        wanted = {text[:end] for text in texts for end in range(1, len(text) + 1)}
        wait_until(lambda: self.step() or self.held["CPU"].keys() == wanted, sorted(wanted))
        wait_until(lambda: self.step() or not self.announcer.busy)
        assert self.held["CPU"].keys() == wanted


@pytest.mark.parametrize("groups", [{}, HYBRID], ids=["attention", "hybrid"])
def test_any_puts_and_removals_end_with_what_lookups_find(
    daemon, client, name, groups, monkeypatch
):
    monkeypatch.setattr(announcer, "TOKENS_PER_STEP", 3)
    model, dice = model_of(name, **groups), random.Random(0)
    prompts = [Prompt("".join(dice.choices("aaab", k=12))) for _ in range(10)]
    with closing(Router(daemon, model)) as router:
        for turn in range(20):
            used = prompts[: turn + 1]
            router.use(used[-1])
            for _ in range(3):
                keys = dice.choice(prompts).keys
                for group in model.groups:
                    put(daemon, model, keys[dice.choice([0, 0, 2]) : dice.randint(3, 6)], group)
                router.step()
            client.remove(model, [dice.choice(dice.choice(prompts).keys)])
            router.comes_to_hold(*(p.text[: 2 * client.lookup(model, p.keys)] for p in used))
        assert router.held["CPU"] and not router.held["STORAGE"]


def test_resets_and_new_keys_amid_all_that_end_with_what_lookups_find(
    daemon, client, name, monkeypatch
):
    """Under new keys the engine's hashes stay, so old and new blocks hold the same for a while."""
    monkeypatch.setattr(announcer, "TOKENS_PER_STEP", 2)
    model, dice, used, epoch = model_of(name), random.Random(0), [], 0
    with closing(Router(daemon, model)) as router:
        for turn in range(300):
            roll = dice.random()
            if roll < 0.1:
                for medium, hashes in zip(MEDIA, router.announcer.start_over(), strict=True):
                    router.remove(medium, hashes)
                assert not any(router.held.values())
            elif roll < 0.15:
                router.announcer.forget_all()
                used, epoch = [], epoch + 1
            elif roll < 0.25 and used:
                client.remove(model, [dice.choice(dice.choice(used).keys)])
            elif roll < 0.6:
                used.append(prompt := Prompt("".join(dice.choices("aaab", k=12))))
                prompt.keys = [b"%04d" % epoch + key[4:] for key in prompt.keys]
                put(daemon, model, prompt.keys)
                router.use(prompt)
            else:
                router.step()
            if turn % 30 == 29:
                router.comes_to_hold(*(p.text[: 2 * client.lookup(model, p.keys)] for p in used))


def test_a_move_to_new_keys_is_spread_over_steps(daemon, name, monkeypatch):
    monkeypatch.setattr(announcer, "TOKENS_PER_STEP", 1)
    model, prompt = model_of(name), Prompt("aabbcc")
    put(daemon, model, prompt.keys)
    with closing(Router(daemon, model)) as router:
        router.use(prompt)
        router.comes_to_hold("aabbcc")
        router.announcer.forget_all()
        for left in "aabb", "aa", "":
            assert router.announcer.busy
            router.step()
            assert max(router.held["CPU"], default="") == left


def test_a_group_that_is_only_handed_off_need_not_be_there(daemon, name):
    model, prompt = model_of(name, **HYBRID), Prompt("aabb")
    put(daemon, model, prompt.keys, "full")
    with closing(Router(daemon, model, ["full"])) as router:
        router.use(prompt)
        router.comes_to_hold("aabb")


@pytest.mark.parametrize("limit", [("MAX_TOKENS", 5), ("MAX_HASHES", 10), ("MAX_BLOCKS", 5)])
def test_the_least_recently_used_are_withdrawn_and_forgotten(daemon, name, monkeypatch, limit):
    monkeypatch.setattr(announcer, *limit)
    model, prompts = model_of(name), [Prompt(text) for text in ("aabbcc", "aadd", "eeff")]
    for prompt in prompts:
        put(daemon, model, prompt.keys)
    with closing(Router(daemon, model)) as router:
        router.use(*prompts[:2])
        router.comes_to_hold("aabbcc", "aadd")
        router.use(prompts[2])
        router.comes_to_hold("aabb", "aadd", "eeff")
        router.use(prompts[0])
        router.comes_to_hold("aabbcc", "eeff")
        router.use(*(Prompt(f"{number:04}") for number in range(100, 999)))
        router.comes_to_hold()
        own = router.announcer
        assert len(own._tree.blocks) == len(own._locations._followed) == 5
        assert not any(own._holders)


def test_a_block_that_the_engine_renames_is_withdrawn_under_its_old_name(daemon, name):
    model, old, new = model_of(name), Prompt("aabbcc"), Prompt("AABB")
    new.keys = old.keys[:2]
    put(daemon, model, old.keys)
    with closing(Router(daemon, model)) as router:
        for prompt in old, new:
            router.use(prompt)
            router.comes_to_hold(prompt.text)


def test_lost_events_and_a_daemon_that_comes_late_and_goes():
    model, first, second = model_of("m"), Prompt("aabb"), Prompt("ccdd")
    with (
        Daemon(pool_size="8MiB", start=False) as daemon,
        closing(LossyWatches()) as watches,
        closing(Router(daemon, model)) as router,
    ):
        router.use(first, second)
        router.comes_to_hold()
        daemon.start()
        put(daemon, model, first.keys)
        router.comes_to_hold("aabb")
        watches.lose()
        with kvd.connect(daemon.socket, timeout=60) as client:
            client.remove(model, first.keys[1:])
        put(daemon, model, second.keys)
        watches.tell()
        router.comes_to_hold("aa", "ccdd")
        daemon.kill()
        router.comes_to_hold()
