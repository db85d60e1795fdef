"""Puts blocks whose bytes do not matter, and follows what a watch says of them."""

import kvd
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb

BLOCK = 4096


def group_of(layer=0, size=BLOCK, **options):
    """Two heads, so that two ranks can write a block."""
    shape = {"kv_heads": 2, "head_dim": size // 2, "dtype": "uint8", "planes": 1}
    return kvd.Group(layers=[layer], **shape | options)


def model_of(name, size=BLOCK, **groups):
    return kvd.Model(name, block_tokens=1, groups=groups or {"default": group_of(size=size)})


def keys_of(label, count):
    return [f"{label}-{number}".encode().ljust(32) for number in range(count)]


def put(daemon, model, keys, group="default", tp=(0, 1)):
    blocks = pb.Inline(
        model=wire.model_message(model),
        group=group,
        keys=keys,
        shard={"tp_rank": tp[0], "tp_size": tp[1]},
    )
    size = len(keys) * model.groups[group].head_dim * 2 // tp[1]
    daemon.call("Put", pb.PutRequest(blocks=blocks, data=bytes(size)))


class View:
    """The (tier, group, key) that a watch has said are there. It fails if one is said twice."""

    def __init__(self, watch):
        self.watch = watch
        self.blocks, self.marks, self.cursor = set(), [], None

    def keys(self, tier="pool", group="default"):
        return {key for *place, key in self.blocks if place == [tier, group]}

    def step(self):
        event = next(self.watch)
        self.cursor = event.cursor
        told = {(event.tier, event.group, key) for key in event.keys}
        assert len(told) == len(event.keys)
        if event.kind == "stored":
            assert not told & self.blocks
            self.blocks |= told
        elif event.kind == "removed":
            assert told <= self.blocks
            self.blocks -= told
        else:
            self.marks.append(event.kind)
            if event.kind == "lost":
                self.blocks.clear()
        return event

    def until(self, condition):
        while not condition():
            self.step()
        return self

    def sync(self):
        while self.step().kind != "synced":
            pass
        return self

    def until_stored(self, key, tier="pool", group="default"):
        return self.until(lambda: (tier, group, key) in self.blocks)
