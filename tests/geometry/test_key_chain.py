"""A key covers all that shaped its block, and is what docs/keys.md says."""

import hashlib
import json
import random
import re
from pathlib import Path

import pytest

import kvd
from kvd.geometry.key_chain import KeyChain, Medium, hash_json, request_salt
from tests.specified import specified_keys

PAGE = (Path(__file__).parents[2] / "docs/keys.md").read_text()
SPECIFIED = json.loads(re.search(r"```json\n(.*?)```", PAGE, re.S)[1])
VECTORS = re.findall(r"^\| `({.*})` \| `(\w{64})` \|$", PAGE, re.M)
MODEL = kvd.Model("m", block_tokens=4, layers=1, kv_heads=1, head_dim=8, dtype="float32")
TOKENS = list(range(100, 120))


def chain_of(tokens, lookahead=0, media=(), **salt):
    groups = {name: kvd.Group(**fields) for name, fields in SPECIFIED["groups"].items()}
    model = kvd.Model(**SPECIFIED | {"groups": groups})
    return KeyChain(model, tokens, request_salt(**salt), lookahead, [Medium(*m) for m in media])


def image(offset, name="a"):
    return Medium(offset, 6, "image", "contents", name)


def distinct(*chains):
    """For each block, how many keys the chains have for it."""
    return [len(set(keys)) for keys in zip(*chains, strict=True)]


@pytest.mark.parametrize(("request_", "last"), VECTORS, ids=[text for text, _ in VECTORS])
def test_the_manuals_vectors(request_, last):
    tokens, request_ = list(range(1, 11)), json.loads(request_)
    assert specified_keys(SPECIFIED, tokens, **request_)[-1].hex() == last
    assert chain_of(tokens, **request_).keys(10)[-1].hex() == last


def test_the_manual_has_its_vectors():
    assert len(VECTORS) == 5


def test_any_request_has_the_specified_keys():
    rng = random.Random(0)
    for _ in range(300):
        tokens = [rng.randrange(1 << 40) for _ in range(rng.randrange(30))]
        media = [[at, 3, "image", "c", f"n{at}"] for at in rng.sample(range(30), rng.randrange(3))]
        request = {"lookahead": rng.choice([0, 0, 1, 6]), "media": media}
        request |= rng.choice([{}, {"cache_salt": ""}, {"epoch": "e", "adapter": ["a", "b", {}]}])
        chain = chain_of(tokens, **request)
        for count in rng.choices(range(len(tokens) + 1), k=3):
            assert chain.keys(count) == specified_keys(SPECIFIED, tokens, count, **request)


def test_a_plain_request_has_the_models_own_keys():
    assert KeyChain(MODEL, TOKENS, request_salt()).keys(10) == MODEL.keys(TOKENS[:10], partial=True)


def test_no_part_of_the_salt_can_pose_as_another():
    salts = [
        request_salt(),
        request_salt(epoch="a"),
        request_salt(adapter="a"),
        request_salt(cache_salt="a"),
        request_salt(cache_salt=""),
        request_salt(fields={"cache_salt": "a"}),
    ]
    assert distinct(*(KeyChain(MODEL, TOKENS, salt).keys(8) for salt in salts)) == [6, 6]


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


def test_json_has_one_hash_in_parts_and_at_once():
    value = [1, "é\n", {"b": {"layers": [0, 7], "window": None, "state": True}, "a": 1.5}]
    text = b'[1, "\\u00e9\\n", {"a": 1.5, "b": {"layers": [0, 7], "state": true, "window": null}}]'
    assert hash_json(value) == hash_json(value, in_parts=True) == hashlib.sha256(text).digest()
