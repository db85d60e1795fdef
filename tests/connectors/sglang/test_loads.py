"""The order of loads, on a stand-in for a tree that has room only for short ones."""

from unittest.mock import MagicMock

import pytest

import kvd
from kvd.connectors.sglang import loads
from kvd.geometry.key_chain import KeyChain

MODEL = kvd.Model("m", block_tokens=2, layers=1, kv_heads=1, head_dim=1, dtype="float32")
SHORT, LONG = [1, 2], [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("queue", "loading"), [([LONG, SHORT], []), ([SHORT, LONG], [SHORT])], ids=["long", "short"]
)
def test_a_load_passes_none_that_sglang_would_run_first(monkeypatch, queue, loading):
    monkeypatch.setattr(loads, "match", lambda *_: (0, None))
    monkeypatch.setattr(loads.Prefix, "key", lambda _, tokens: range(tokens))
    monkeypatch.setattr(loads.Slots, "take", lambda _t, _m, key, *_: len(key) < 4 and MagicMock())
    lookups = MagicMock()
    fills = MagicMock(**{"is_busy.return_value": False})
    waiting = loads.Loads(MagicMock(), MODEL, lookups, fills, MagicMock())
    prefixes = []
    for tokens in reversed(queue):  # SGLang may sort its queue, as by priority
        req = MagicMock(full_untruncated_fill_ids=tokens, **{"kv.holds_kv": False})
        req._compute_max_prefix_len.return_value = len(tokens)
        prefixes.insert(0, loads.Prefix(req, KeyChain(MODEL, tokens)))
        waiting.arrive(prefixes[0])
        keys, _, answer = lookups.start.call_args.args
        answer(len(keys), False)
    assert not any([waiting.may_run(prefix) for prefix in prefixes])
    waiting.step()
    started = [prefix.req for prefix in prefixes if prefix.phase is loads.Phase.LOADING]
    assert [req.full_untruncated_fill_ids for req in started] == loading
