"""What a node remembers of clears and removals, in files and in the directory."""

import asyncio
import time
from types import SimpleNamespace

import numpy as np
import pytest

import kvd
from kvd.geometry.model import space_of
from kvd.peer.clearing.files import StampFiles
from kvd.peer.clearing.removed_keys import RemovedKeys
from kvd.peer.clearing.screen import Screen
from kvd.peer.clearing.stamps import Scope, covering, latest

LLAMA = Scope(None, "llama")


def test_a_clear_covers_only_its_tenant_and_model_and_no_tenant_crowds_out_another():
    stamps = {LLAMA: 1, Scope("a", None): 2, Scope("b", "qwen"): 3}
    asked = [("", "llama"), ("", "qwen"), ("a", "llama"), ("b", "qwen"), ("b", "llama")]
    assert [covering(stamps, *scope) for scope in asked] == [1, 0, 2, 3, 1]
    kept = latest(stamps, {Scope("b", str(n)): 10 + n for n in range(1000)})
    assert len(kept) == 258 and {LLAMA, Scope("a", None), Scope("b", "999")} <= set(kept)


def test_only_tickets_pass_from_a_node_that_lacks_an_old_clear():
    model = kvd.Model("llama", block_tokens=4, layers=1, kv_heads=1, head_dim=8, dtype="int32")
    an_hour_ago = int((time.time() - 3600) * 1e6)
    screen = Screen(SimpleNamespace(known={LLAMA: an_hour_ago}), None)
    screen.check_source(model, 0, has_ticket=True)
    with pytest.raises(kvd.PullFailed, match="last clear"):
        screen.check_source(model, 0, has_ticket=False)


def test_a_clear_counts_as_done_only_if_all_surviving_blocks_have_had_it(tmp_path):
    def files(socket, *drives):
        return StampFiles(str(tmp_path / socket), [str(tmp_path / drive) for drive in drives])

    def done(*places, pool_is_empty=False):
        return asyncio.run(files(*places).load(pool_is_empty))[1][LLAMA]

    for drive in ("one", "two", "new"):
        (tmp_path / drive).mkdir()
        (tmp_path / drive / "blocks").touch()
    asyncio.run(files("s", "one", "two").save({LLAMA: 1}))
    asyncio.run(files("s", "one").save({LLAMA: 2}))
    assert (done("s", "one"), done("s", "one", "new"), done("s", "one", "two")) == (2, 2, 1)
    assert (done("s", "new"), done("lost", "one")) == (0, 0)
    assert done("lost", "one", pool_is_empty=True) == 2
    (tmp_path / "one" / "clears.json").write_text("[[")
    assert done("s", "one") == 0


def test_the_latest_removed_keys_outlast_a_restart(tmp_path):
    model = kvd.Model("m", block_tokens=4, layers=1, kv_heads=1, head_dim=8, dtype="int32")
    space, socket = space_of(model, None), str(tmp_path / "socket")
    keys = np.zeros((700_000, 5), np.uint64)
    keys[:, 0], keys[:, 4] = np.arange(len(keys)), 8

    def found(stamp, some):
        return len(asyncio.run(RemovedKeys(socket).among(space, stamp, some)))

    assert found(0, keys[:9]) == 0 and not list(tmp_path.iterdir())
    asyncio.run(RemovedKeys(socket).add([space], 0, keys[:600_000]))
    assert found(0, keys[600_000 - 262_144 : 600_000]) == 262_144
    assert found(0, keys[600_000:]) + found(0, keys[:100_000]) + found(1, keys[500_000:]) < 9
