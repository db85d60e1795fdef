"""A request is read as protobuf reads it."""

import asyncio
import hashlib
import random

import pytest
from google.protobuf.message import DecodeError

import kvd
from kvd.daemon import unpacking
from kvd.geometry.limits import MAX_KEYS, MAX_PAGES
from kvd.v1 import kvd_pb2 as pb

# Fields of a later release: a number, 8 bytes, 4 bytes, a string, a group, and a tag of two bytes.
LATER = [b"\x78\x85\x01", b"\x79" + bytes(8), b"\x7d" + bytes(4), b"\x7a\x02\x12\x20", b"\x7b\x7c"]
LATER += [b"\xa2\x01\x01\x12"]


def packed(keys):
    return b"".join(
        (hashlib.sha256(key).digest() if len(key) > 32 else key.ljust(32, b"\0"))
        + len(key).to_bytes(8, "little")
        for key in keys
    )


async def keys_in(kind, data):
    return (await (await unpacking.unpack(kind, data)).keys()).tobytes()


@pytest.mark.parametrize("count", [0, 1, 257, 4097, 40_000])
@pytest.mark.parametrize("sizes", [[32], [31, 33], [1, 64, 32, 9]], ids=str)
def test_keys_are_the_same_however_many_come(count, sizes):
    dice = random.Random(count)
    keys = [dice.randbytes(sizes[i % len(sizes)]) for i in range(count)]
    blocks = pb.Blocks(model={"name": "m"}, keys=keys, shards=[{"tp_size": 2}])
    data = pb.LeaseRequest(blocks=blocks, ttl=1).SerializeToString() + LATER[0]
    assert asyncio.run(keys_in(pb.LeaseRequest, data)) == packed(keys)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [([b""], "0 bytes"), ([bytes(65)], "65 bytes"), ([b"k"] * MAX_KEYS, "over the limit")],
    ids=["empty", "long", "many"],
)
def test_a_bad_key_is_refused_wherever_it_stands(keys, complaint):
    data = pb.Blocks(keys=[b"key"] * 5000 + keys).SerializeToString()
    with pytest.raises(kvd.InvalidRequest, match=complaint):
        asyncio.run(keys_in(pb.Blocks, data))


def test_pages_are_taken_up_to_their_limit():
    data = pb.TransferRequest(pages=[7] * MAX_PAGES).SerializeToString()
    assert unpacking.Unpacked(pb.TransferRequest, data).pages().sum() == 7 * MAX_PAGES
    data = pb.TransferRequest(pages=[7] * (MAX_PAGES + 1)).SerializeToString()
    with pytest.raises(kvd.InvalidRequest, match="over the limit"):
        unpacking.Unpacked(pb.TransferRequest, data).pages()


def some_fields(kind, dice):
    keys = [dice.randbytes(dice.choice([1, 32, 40])) for _ in range(dice.randrange(4))]
    if kind is pb.PutRequest:
        data = dice.randbytes(dice.choice([1, 127, 128, 20000]))
        fields = [kind(blocks={"keys": keys, "layout": "B"}), kind(data=data)]
        return [*(field.SerializeToString() for field in fields), b"\x12\x00"]
    pages = dice.choices([0, 127, 128, 1 << 40, -1, -(1 << 63)], k=3)
    fields = [kind(keys=keys, id=1 << 63), kind(pages=pages, layers=[3])]
    return [*(field.SerializeToString() for field in fields), b"\x28\x05"]  # a page, not packed


@pytest.mark.parametrize("kind", [pb.PutRequest, pb.TransferRequest], ids=["put", "transfer"])
def test_any_order_repeat_or_damage_gives_what_protobuf_makes_of_it(kind, monkeypatch):
    async def check():
        dice, accepted = random.Random(0), 0
        for _ in range(3000):
            fields = [*some_fields(kind, dice), dice.choice(LATER)]
            data = bytearray(b"".join(dice.choices(fields, [4, 4, 1, 2], k=dice.randrange(4))))
            if data and dice.random() < 0.3:
                data[dice.randrange(min(len(data), 24))] = dice.randrange(256)
            data = bytes(data[: dice.choice([None, None, None, -1])])
            try:
                expected = kind.FromString(data)
            except DecodeError:
                with pytest.raises(kvd.InvalidRequest, match="the message is no"):
                    await unpacking.unpack(kind, data)
                continue
            request = await unpacking.unpack(kind, data)
            if kind is pb.PutRequest:
                assert request.data().tobytes() == expected.data
                expected, found, others = expected.blocks, request.message.blocks, ["layout"]
            else:
                assert request.pages().tolist() == expected.pages
                found, others = request.message, ["id", "layers"]
            assert all(getattr(found, name) == getattr(expected, name) for name in others)
            if all(0 < len(key) <= 64 for key in expected.keys):
                assert (await request.keys()).tobytes() == packed(expected.keys)
                accepted += 1
        assert 1000 < accepted < 2500

    monkeypatch.setattr(unpacking, "_PLAIN_BYTES", 0)
    asyncio.run(check())


@pytest.mark.parametrize("seed", range(4))
def test_a_long_model_and_its_shards_are_what_protobuf_makes_of_them(seed):
    dice = random.Random(seed)

    def blocks():
        groups = [{"name": str(n), "layers": range(dice.randrange(4096))} for n in range(30)]
        shards = [{"layers": range(dice.choice([0, 4096]))} for _ in range(dice.randrange(30))]
        model = {"name": str(dice.random()), "groups": groups}
        return pb.Blocks(model=model, shards=shards).SerializeToString()

    # A message that stands twice is merged.
    data = b"".join(dice.sample([blocks(), blocks(), *LATER[:4]], 6))
    assert unpacking.Unpacked(pb.Blocks, data).message == pb.Blocks.FromString(data)
    lease = pb.LeaseRequest(blocks=pb.Blocks.FromString(data), ttl=3)
    assert unpacking.Unpacked(pb.LeaseRequest, lease.SerializeToString()).message == lease
    with pytest.raises(kvd.InvalidRequest, match="the message is no"):
        unpacking.Unpacked(pb.Blocks, data + b"\x0a\x02\x1a\x05")
