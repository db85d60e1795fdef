import asyncio
import hashlib
import random

import pytest

from kvd.daemon.unpacking import keys_of
from kvd.v1 import kvd_pb2 as pb


@pytest.mark.parametrize("count", [0, 1, 257, 8192, 8193, 20_000])
@pytest.mark.parametrize("sizes", [[32], [31, 33], [1, 64, 32]], ids=str)
def test_keys_are_the_same_however_many_come(count, sizes):
    dice = random.Random(count)
    # Spaces are 32, as the size of a hash is.
    keys = [bytes(dice.choices(b" \x12a", k=sizes[i % len(sizes)])) for i in range(count)]
    data = pb.Blocks(model={"name": "m"}, keys=keys, shards=[{"tp_size": 2}]).SerializeToString()
    from_a_later_client = pb.Blocks.FromString(data + b"\x7a\x20" + bytes(32))
    assert asyncio.run(keys_of(from_a_later_client)).tobytes() == b"".join(
        (hashlib.sha256(key).digest() if len(key) > 32 else key.ljust(32, b"\0"))
        + len(key).to_bytes(8, "little")
        for key in keys
    )
