"""A source that the directory names can cost a miss, but no error and no repeated wait."""

from tests.daemons import wait_until
from tests.peer.directory.servers import Server
from tests.peer.nodes import Blocks, started


def count_of(node, blocks):
    with node.pull(blocks).result(60) as lease:
        return lease.count


def test_a_small_pool_and_a_paused_source_give_shorter_hits(stack):
    shared = {"directory": stack.enter_context(Server()).url, "directory_timeout": 5}
    source, reader = started(stack, shared, shared | {"peer_listen": None, "pool_size": "4MiB"})
    wanted, large = Blocks(8), Blocks(80)
    source.put(wanted)
    source.put(large)
    count = wait_until(lambda: count_of(reader, large), "the hints")
    assert 32 < count < 64 and reader.has(large, slice(count))

    reader.clear()
    reader.put(wanted, slice(3))
    before = reader.metric("kvd_pull_fallbacks_total")
    source.pause()
    assert [count_of(reader, wanted) for _ in range(5)] == [3] * 5
    assert reader.metric("kvd_pull_fallbacks_total") - before == 1
    source.resume()
    wait_until(lambda: count_of(reader, wanted) == 8, "the source to be asked again")
    assert reader.has(wanted)
    for node in (source, reader):
        node.wait_empty()
        node.check_health()
