"""What a router comes to see of kvd, from vLLM's real scheduler."""

import threading
from unittest import mock

from vllm.v1.engine import EngineCoreRequestType

from tests.connectors.vllm.engines import kvd_config, multi_config
from tests.connectors.vllm.routers.listener import EVENTS, Listener, flood, half
from tests.connectors.vllm.simulator import PAGE, Server, continued, text
from tests.daemons import wait_until


def on(node, function, *args):
    return node.engine.call(lambda driver: function(driver.server, *args))


def serve(node, tokens, count=1, salt=None):
    on(node, lambda server: server.finish(server.add(tokens, count, cache_salt=salt)))
    return node.last(continued(tokens, len(tokens) + count), salt)


def test_blocks_are_announced_before_the_engine_idles_and_as_it_describes_its_own(node):
    prompt = serve(node, text(300), count=100)
    assert node.view(prompt) == (384, 384)
    assert node.lookup(prompt) == 384
    assert {(0, name) for name in node.router.held["CPU"]} <= node.router.own.keys()
    told = len(node.router.events)
    serve(node, prompt.tokens[:300], count=100)
    node.step()
    assert not [event for event in node.router.events[told:] if event["type"] == "BlockStored"]


def test_a_page_that_two_blocks_share_is_announced_once_and_stays_for_either(node):
    shared = text(96)
    first, second = (serve(node, shared + text(100)) for _ in range(2))
    node.agrees(first, 192), node.agrees(second, 192)
    node.remove(first.keys[1:2])
    wait_until(lambda: node.view(first) == (96, 96))
    node.agrees(second, 192)
    node.remove(second.keys[1:2])
    node.agrees(first, 64), node.agrees(second, 64)


def test_a_salt_is_on_the_first_page_and_keeps_requests_apart(node):
    tokens = text(200)
    salted = serve(node, tokens, salt="pepper")
    node.agrees(salted, 192)
    assert node.view(salted._replace(salt=None)) == (0, 0)
    plain = serve(node, tokens)
    node.remove(salted.keys)
    node.agrees(salted, 0), node.agrees(plain, 192)


def test_a_request_that_bypasses_kvd_is_not_announced(node):
    def bypassing(server, tokens):
        with mock.patch.object(half(server).keys, "chain", return_value=None):
            server.finish(server.add(tokens, 1))

    tokens = text(200)
    on(node, bypassing, tokens)
    assert node.view(node.last(tokens)) == (0, 0)


def test_evicted_and_cleared_blocks_are_withdrawn_and_come_back_with_their_parent(node):
    prompt = serve(node, text(300))
    for empty in flood, type(node.daemon).clear:
        node.agrees(prompt, 256)
        empty(node.daemon)
        node.agrees(prompt, 0)
        serve(node, prompt.tokens[:300])
    node.agrees(prompt, 256)
    node.remove(prompt.keys[1:2])
    node.agrees(prompt, 64)
    serve(node, prompt.tokens[:130])
    node.agrees(prompt, 256)


def test_a_daemon_restarts_with_its_pool_and_without(node):
    prompt = serve(node, text(300))
    node.agrees(prompt, 256)
    node.daemon.stop()
    wait_until(lambda: node.view(prompt) == (0, 0))
    node.daemon.start()
    node.agrees(prompt, 256)
    node.daemon.kill()
    node.daemon.flags["pool_file"].unlink()
    node.daemon.start()
    node.agrees(prompt, 0)
    wait_until(lambda: node.view(serve(node, prompt.tokens[:300])) == (256, 256))


def test_requests_go_on_and_the_engine_idles_while_the_daemon_is_paused(node):
    before = serve(node, text(200))
    node.agrees(before, 192)
    node.daemon.pause()
    try:
        during = serve(node, text(200))
        assert node.view(during) == (0, 0)
    finally:
        node.daemon.resume()
    wait_until(lambda: node.view(serve(node, during.tokens[:200])) == (192, 192))
    node.agrees(before, 192)


def test_news_wakes_an_idle_engine_but_not_one_that_is_paused(node):
    def wait_for_work(server):
        """As the server's loop does."""
        while not server.core.has_work():
            assert server.core.input_queue.get(timeout=60)[0] is EngineCoreRequestType.WAKEUP

    prompt = serve(node, text(200))
    node.agrees(prompt, 192)
    node.remove(prompt.keys[2:])
    on(node, wait_for_work)
    node.agrees(prompt, 128)
    on(node, Server.control, "pause_scheduler", "keep", False)
    node.daemon.clear()
    wait_until(lambda: on(node, lambda server: half(server).events._announcer.busy))
    assert not on(node, lambda server: server.core.has_work())
    on(node, Server.control, "resume_scheduler")
    node.agrees(prompt, 0)


def test_a_reset_of_the_engines_cache_hides_nothing_and_new_keys_hide_all(node):
    prompt = serve(node, text(200))
    node.agrees(prompt, 192)
    on(node, Server.forget)
    assert node.view(prompt) == (192, 192)
    on(node, Server.control, "reset_prefix_cache", False, True)
    assert node.view(prompt) == (0, 0)
    assert node.lookup(prompt) == 192
    again = serve(node, prompt.tokens[:200])
    node.agrees(again, 192)
    node.remove(again.keys)
    node.agrees(again, 0)


def test_a_window_counts_only_where_the_model_can_resume(simulate, daemon):
    with simulate(daemon, "window", num_gpu_blocks_override=201, max_model_len=1024) as engine:
        engine.call(Server.run, lambda _: None)
        node = Listener(engine, daemon, PAGE)
        prompt = serve(node, text(600))
        node.agrees(prompt, 576)
        node.remove(prompt.keys[7:8])
        node.agrees(prompt, 448)
        check_the_group(node)


def test_a_recurrent_state_under_multiconnector(start_engine, daemon, prompt):
    config = multi_config(kvd_config(daemon.socket))
    with start_engine(config, "mamba", kv_events_config=EVENTS, enable_prefix_caching=True) as one:
        page = one.call(lambda driver: driver.scheduler.block_size)
        node, tokens = Listener(one, daemon, page), prompt(700)
        one.run(tokens)
        stored = node.last(tokens)
        count = node.lookup(stored)
        assert count == one.run(tokens).loaded > node.model.block_tokens
        node.agrees(stored, count)
        node.remove([stored.keys[count // node.model.block_tokens - 1]])
        assert node.lookup(stored) < count
        node.agrees(stored, node.lookup(stored))
        check_the_group(node)


def check_the_group(node):
    """All of kvd's events are of one group, which the engine itself calls full attention."""
    (group,) = {event["group_idx"] for event in node.router.events}
    kinds = {rest[0] for (index, _), (*_, rest) in node.router.own.items() if index == group}
    assert kinds == {"full_attention"}


def test_with_events_off_nothing_watches(plain, prompt):
    plain.run(prompt())
    threads = plain.call(lambda _: [thread.name for thread in threading.enumerate()])
    assert "kvd-leases" in threads and not {"kvd-watch", "kvd-locate"} & set(threads)
    assert plain.call(lambda driver: half(driver).events) is None
