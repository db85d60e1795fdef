"""A key covers all that shaped its block, and stays as it was released."""

import hashlib
import json

import kvd
from kvd.geometry.key_chain import KeyChain, Medium, chain_root

MODEL = kvd.Model("m", block_tokens=4, layers=1, kv_heads=1, head_dim=8, dtype="float32")
TOKENS = list(range(100, 120))


def image(offset, name="a"):
    return Medium(offset, 6, "image", "contents", name)


def distinct(*chains):
    """For each block, how many keys the chains have for it."""
    return [len(set(keys)) for keys in zip(*chains, strict=True)]


def test_a_plain_request_keeps_the_released_keys():
    salt = hashlib.sha256(json.dumps({"adapter": None, "epoch": "", "salt": "s"}).encode()).digest()
    released = []
    for block in TOKENS[:4], TOKENS[4:8], TOKENS[8:10]:
        (salt,) = MODEL.keys(block, salt=salt, partial=True)
        released.append(salt)
    assert KeyChain(MODEL, TOKENS, chain_root("", None, "s", {})).keys(10) == released


def test_no_part_of_the_root_can_pose_as_another():
    roots = [
        chain_root("", None, None, {}),
        chain_root("a", None, None, {}),
        chain_root("", "a", None, {}),
        chain_root("", None, "a", {}),
        chain_root("", None, "", {}),
        chain_root("", None, None, {"request.salt": "a"}),
    ]
    assert distinct(*(KeyChain(MODEL, TOKENS, root).keys(8) for root in roots)) == [6, 6]


def test_keys_follow_a_list_that_grows():
    tokens = TOKENS[:6]
    chain = KeyChain(MODEL, tokens, b"")
    short = chain.keys(6)
    tokens += TOKENS[6:]
    assert chain.keys(20) == KeyChain(MODEL, TOKENS, b"").keys(20)
    assert chain.keys(6) == short
    assert distinct(short, chain.keys(8)) == [1, 2]


def test_an_image_counts_from_the_block_where_it_starts():
    media = [[], [image(5)], [image(5, "b")], [image(6)], [image(12), image(5)]]
    chains = [KeyChain(MODEL, TOKENS, b"", media=some).keys(20) for some in media]
    assert distinct(*chains) == [1, 4, 4, 5, 5]


def test_a_draft_layer_makes_keys_cover_the_next_token():
    def keys(*after, media=()):
        return KeyChain(MODEL, [*TOKENS[:8], *after], b"", 1, media).keys(8)

    assert distinct(keys(5, 6), keys(7, 6), keys(5, 6, media=[image(8)])) == [1, 3]
    assert keys(5, 6) == keys(5, 9)
