"""Under load, an engine with kvd is no worse off than one without."""

import itertools
import random
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from vllm.v1.engine.core import EngineCore

import kvd
from kvd.connectors.vllm.scheduler import lookup_queue, request_state
from kvd.connectors.vllm.scheduler.phases import TRANSITIONS, Phase
from kvd.v1 import kvd_pb2 as pb
from tests import oracle
from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.simulator import PAGE, PREFILL, Server, text
from tests.daemons import Daemon, wait_until

SMALL = {"num_gpu_blocks_override": 41, "max_model_len": 512, "max_num_batched_tokens": 200}
TRAINED = {"revision": "run-{weight_version}", "verify": 0.3}
HIT = "hit_tokens:pool"
ENGINES = {
    "roomy": {"num_gpu_blocks_override": 257},
    "small": SMALL,
    "async": SMALL | {"model": "AsyncModel", "scheduling_policy": "priority"},
    "early": SMALL | {"model": "AsyncModel", "max_num_inflight_kv_loads": 3},
    "window": SMALL | {"family": "window", "num_gpu_blocks_override": 121},
    "trained": SMALL | {"model": "AsyncModel", "settings": TRAINED},
    "producer": {"role": "kv_producer"},
    "consumer": {"role": "kv_consumer"},
}


@pytest.fixture(scope="module")
def own_daemon():
    with Daemon(pool_size="256MiB") as daemon:
        yield daemon


@pytest.fixture(scope="module")
def engines(start_engine, own_daemon):
    started = {}

    def start(family="gqa", model="Model", role="kv_both", settings=(), **args):
        config = kvd_config(
            own_daemon.socket, role, block_tokens=2 * PAGE, timeout=3, **dict(settings)
        )
        args |= {"worker_cls": f"tests.connectors.vllm.simulator.{model}", "block_size": PAGE}
        return stack.enter_context(start_engine(config, family, max_num_seqs=8, **args))

    def of(name):
        if name not in started:
            started[name] = start(**ENGINES[name])
        return started[name]

    with ExitStack() as stack:
        yield of


@pytest.fixture
def run(engines, own_daemon):
    """Runs a function on an engine's `Server`. No lease may outlast the test."""
    yield lambda name, function, *args: engines(name).call(Server.run, function, *args)
    wait_until(lambda: not own_daemon.status().leases, "the leases to end", timeout=10)


def cached(server, *prompts):
    for prompt in prompts:
        server.finish(server.add(prompt, 1))
        server.forget()


def outcomes(counts):
    return {name: n for name, n in counts.items() if "_tokens:" in name or name == "handoff_tokens"}


def loading(server):
    requests = server.scheduler.requests.values()
    return [r.request_id for r in requests if r.status.name == "WAITING_FOR_REMOTE_KVS"]


@pytest.mark.parametrize("first", ["loads", "fails", "is aborted"])
def test_a_burst_on_one_prefix_loads_it_once(run, first):
    def burst(server, prefix):
        cached(server, prefix)
        failures = iter([first == "fails"])
        server.model.delay, server.model.fails = lambda: 5, lambda: next(failures, False)
        names = [server.add(prefix + text(20)) for _ in range(8)]
        if first == "is aborted":
            server.until(lambda: loading(server))
            names.remove(leader := loading(server)[0])
            server.core.abort_requests([leader])
        server.finish(*names)
        return server.counts, server.most_pages

    counts, pages = run("roomy", burst, text(768))
    assert counts["loads"] == {"loads": 1, "fails": 0, "is aborted": 2}[first]
    assert pages <= 768 // PAGE + 8
    # The others share the engine's own copy.
    assert outcomes(counts) == {"missed_tokens:failed" if first == "fails" else HIT: 768}


def test_a_burst_on_branching_prefixes_loads_each_branch_once(run):
    def burst(server, trunk, branches):
        cached(server, *(trunk + branch for branch in branches))
        server.model.delay = lambda: 5
        server.finish(*(server.add(trunk + branch + text(9), 40) for branch in branches * 4))
        return server.counts["loaded_tokens"]

    assert run("roomy", burst, text(256), [text(128), text(192)]) == 256 + 128 + 192


def test_waiting_hits_do_not_take_the_pages_of_running_requests(run):
    """Eight of these fit in the engine to their end, so without kvd none is preempted."""

    def queue(server, prompts):
        cached(server, *prompts)
        server.finish(*(server.add(p, 40 + n) for n, p in enumerate(prompts)))
        return server.counts

    counts = run("small", queue, [text(65) for _ in range(24)])
    assert (counts["loads"], counts["preemptions"]) == (24, 0)


@pytest.mark.parametrize("crowd", ["hand-offs", "others"])
def test_a_standing_queue_starves_nobody(run, crowd):
    def overtakers(server):
        prompts = [text(20) for _ in range(240)]
        tickets = server.store(*prompts)
        arrivals = [(p, 3, t if crowd == "hand-offs" else None) for p, t in zip(prompts, tickets)]  # noqa: B905
        lone = text(70)
        (ticket,) = server.store(lone)
        before = len(server.ended)
        for _ in range(80):
            server.add(*arrivals.pop())
        name = server.add(lone, 3, None if crowd == "hand-offs" else ticket)
        while name not in server.ended:
            server.step()
            while arrivals and len(server.scheduler.requests) <= 80:
                server.add(*arrivals.pop())
        for unused in [*tickets, ticket]:
            server.refuse(unused)
        return list(server.ended).index(name) - before

    assert run("roomy", overtakers) <= 80 + 8


@pytest.mark.parametrize("kind", ["hits", "hand-offs"])
def test_later_misses_do_not_overtake(run, kind):
    def overtakers(server, prompts):
        tickets = server.store(*prompts)
        for unused in tickets if kind == "hits" else ():
            server.refuse(unused)
        server.model.delay = lambda: 3
        first = [
            server.add(prompt, 20 + n % 7, None if kind == "hits" else tickets[n])
            for n, prompt in enumerate(prompts)
        ]
        later = [server.add(text(70), 20) for _ in range(40)]
        server.finish(*first)
        ended = sum(name in server.ended for name in later)
        server.core.abort_requests(later)
        return ended, server.counts["loads"]

    ended, loads = run("roomy", overtakers, [text(70) for _ in range(40)])
    assert (ended < 8, loads) == (True, 40)  # only those that run beside the last may end first


def test_an_urgent_request_takes_the_next_seat(run):
    def overtakers(server):
        others = [server.add(text(70), 12 + n, priority=1) for n in range(90)]
        server.until(lambda: len(server.scheduler.running) == 8)
        urgent = server.add(text(70), 1)
        server.finish(urgent)
        ended = sum(name in server.ended for name in others)
        server.core.abort_requests(others)
        return ended

    assert run("async", overtakers) <= 3


def test_loads_start_early_where_the_engine_allows_it(run):
    def early(server, prompt):
        cached(server, prompt)
        others = [server.add(text(5), 100) for _ in range(8)]
        server.until(lambda: len(server.scheduler.running) == 8)
        name = server.add(prompt)
        server.until(lambda: loading(server) or others[0] in server.ended)
        return loading(server) == [name] and len(server.scheduler.running) == 8

    assert run("early", early, text(70))


def test_nothing_is_preempted_for_pages_that_a_save_is_about_to_free(run):
    def crowd(server):
        server.model.delay = lambda: 100
        names = [server.add(text(380), 60) for _ in range(2)]  # 12 of the 40 pages, then 14
        server.until(lambda: all(server.tokens[name] for name in names))
        server.finish(server.add(text(448), 1), *names)  # its save holds 14 more
        return server.counts["preemptions"]

    assert run("small", crowd) == 0


ENDINGS = {
    "refused": lambda server, prompt, params: server.refuse(params),
    "aborted at once": lambda server, prompt, params: server.core.abort_requests(
        [server.add(prompt, 4, params)]
    ),
    "another model": lambda server, prompt, params: server.add(
        prompt, 4, params | {"kvd": params["kvd"] | {"model": "other"}}
    ),
    "too old": lambda server, prompt, params: server.add(
        prompt, 4, params | {"kvd": params["kvd"] | {"began": -1}}
    ),
    "reads no cache": lambda server, prompt, params: server.add(
        prompt, 4, params, sampling={"prompt_logprobs": 1}
    ),
    "bypasses kvd": lambda server, prompt, params: server.core.abort_requests(
        [server.add(prompt, 4, params, resumable=True)]
    ),
    "paused": lambda server, prompt, params: (
        server.control("pause_generation", "abort", False),
        server.add(prompt, 4, params),
        server.control("resume_scheduler"),
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_ticket_that_goes_unused_ends_at_once(run, own_daemon, ending):
    prompt = text(200)
    (params,) = run("producer", Server.store, prompt)
    assert own_daemon.status().leases
    run("consumer", ENDINGS[ending], prompt, params)


def test_evicted_tokens_are_told_from_new_ones(run, engines, own_daemon):
    def ask(server, prompt):
        server.finish(server.add(prompt, 1))
        return outcomes(server.counts)

    shape = {"layers": 1, "kv_heads": 1, "head_dim": 2 << 20, "dtype": torch.float32}
    prompt, flood = text(200), kvd.Model("flood", block_tokens=1, **shape)
    own_daemon.clear()
    assert run("roomy", ask, prompt) == {"missed_tokens:never_stored": 192}
    name = engines("roomy").stored_model().name
    with kvd.connect(own_daemon.socket, timeout=60) as client:
        keys, worker = itertools.count(), oracle.Worker(flood, page_count=1)
        with worker.attach(client) as cache:
            while any(stored.model == name for stored in own_daemon.status().models):
                cache.put([b"%d" % next(keys)], [0]).result(60)
    own_daemon.call("Clear", pb.ClearRequest(model="flood"))
    expected = {"missed_tokens:evicted": 192, "missed_tokens:never_stored": 64}
    assert run("roomy", ask, prompt + text(64)) == expected


def test_kv_both_hands_off_when_it_is_alone(run):
    def decode(server, prompt, params):
        server.finish(server.add(prompt, 4, params))
        return server.counts["loaded_tokens"]

    prompt = text(200)
    assert run("small", decode, prompt, *run("roomy", Server.store, prompt)) == 199


@pytest.mark.parametrize(("name", "may_decline"), [("producer", False), ("roomy", True)])
def test_a_producer_saves_whole_for_a_decode_that_gets_no_ticket(run, name, may_decline):
    def flags(server, prompt):
        with mock.patch.object(kvd.Cache, "put", autospec=True, side_effect=kvd.Cache.put) as put:
            cached(server, prompt)
        return {call.kwargs["may_decline"] for call in put.call_args_list}

    assert run(name, flags, text(200, random.Random(name))) == {may_decline}


def test_a_role_that_cannot_hand_off_says_so(run, engines):
    def ask(server, params):
        outputs = server.finish(*(server.add(text(200), 1, params) for _ in range(2)))
        return outputs[0].kv_transfer_params, server.counts["missed_handoffs"]

    (ticket,) = run("producer", Server.store, text(200))
    for role, params, cure in [
        ("consumer", PREFILL, 'Give prefill the role "kv_producer"'),
        ("producer", ticket, 'Give decode the role "kv_consumer"'),
        ("consumer", {"do_remote_prefill": True}, "brings no ticket"),
    ]:
        assert run(role, ask, params) == (None, 2)
        assert engines(role).log.read_text().count(cure) == 1


def reset(server, running, external):
    done = server.control("reset_prefix_cache", running, external)
    assert done or not running
    server.model.weights += done and external


def pause(server, mode, clear):
    server.control("pause_generation", mode, clear)
    server.model.weights += clear
    server.step()
    server.control("resume_scheduler")


def sleep(server, level, mode, external):
    server.control("sleep", level, mode, external)
    server.model.weights += bool(level and external)
    server.step()
    server.control("wake_up", None if level else ["scheduling"])


def release_memory(server, mode):
    server.control("pause_generation", mode, False)
    server.control("release_kv_cache_memory", False)
    server.control("wake_up", ["kv_cache"])


def sleep_offline(server, mode, external):
    """`LLM.sleep` in the engine's own process does not wait for the engine to be idle."""
    external |= server.core.batch_queue is not None  # else vLLM loses the output in flight
    server.until(lambda: not server.model.late)  # a real worker has begun its copies by now
    if mode == "abort":  # there, the front end tells the callers
        requests = server.scheduler.requests.values()
        server.core._send_abort_outputs([r for r in requests if not r.is_finished()])

    def step_and_keep(step=server.core.step_fn):
        """vLLM drops the outputs of the steps that it takes here, and their counts with them."""
        outputs, executed = step()
        for output in (outputs or {}).items():
            server.core.output_queue.put(output)
        return outputs, executed

    with mock.patch.object(server.core, "step_fn", step_and_keep):
        EngineCore.pause_scheduler(server.core, mode, True, external)
    server.core.model_executor.sleep(1)
    server.model.weights += external
    server.control("wake_up")


BOTH, MODES = (False, True), ("abort", "wait", "keep")
CONTROLS = [
    *((reset, running, external) for running in BOTH for external in BOTH),
    *((pause, mode, clear) for mode in MODES for clear in BOTH),
    *((sleep, n, mode, external) for n in range(3) for mode in MODES for external in BOTH),
    *((release_memory, mode) for mode in MODES),
    *((sleep_offline, mode, external) for mode in ("abort", "keep") for external in BOTH),
]


@pytest.mark.parametrize("engine", ["small", "async"])
def test_every_control_works_with_requests_at_every_stage(run, engine):
    def each(server):
        for control, *args in CONTROLS:
            server.model.delay = lambda: 0
            prompts = [text(70) for _ in range(5)]
            tickets = server.store(*prompts)
            names = [server.add(text(70), 60), server.add(text(70), 1, PREFILL)]
            server.until(lambda: server.tokens[names[0]])  # noqa: B023
            server.model.delay = lambda: 20
            names += [server.add(p, 4, t) for p, t in zip(prompts[:3], tickets, strict=False)]
            server.until(lambda: len(loading(server)) == 3)
            server.core.abort_requests([names.pop()])
            names += [server.add(prompts[0]), server.add(prompts[3], 4, tickets[3])]
            server.refuse(tickets[4])
            print("control:", control.__name__, *args, flush=True)  # for the log of a failure
            control(server, *args)
            if params := server.finish(*names)[1].kv_transfer_params:
                server.refuse(params)

    run(engine, each)


@pytest.mark.parametrize("when", ["before", "during"])
def test_every_control_works_when_a_load_fails(run, when):
    def each(server):
        for control, *args in CONTROLS:
            server.model.delay = lambda: 0
            cached(server, prompt := text(70))
            server.model.delay, server.model.fails = lambda: 3, lambda: True
            name, failed = server.add(prompt), server.scheduler.failed_recving_kv_req_ids
            server.until(lambda: failed if when == "before" else loading(server))  # noqa: B023
            print("control:", control.__name__, *args, flush=True)
            control(server, *args)
            server.finish(name)

    run("small", each)


def tell(server):
    """A trainer's update. A request follows it, so that a later reset is not taken for its own."""
    server.control("pause_generation", "keep", True)
    server.control("collective_rpc", "retrain")
    server.control("set_weight_version", f"{server.model.weights} {len(server.requests)}")
    server.control("resume_scheduler")
    server.finish(server.add(text(3), 1, priority=-1))


def rerun(server, prompt):
    """The tokens that are loaded for a prompt. The model checks that their KV is its own."""
    server.forget()
    with mock.patch.object(server.scheduler.connector._scheduler._verifier, "_share", 0):
        server.finish(server.add(prompt))
    return server.counts["loaded_tokens"]


@pytest.mark.parametrize("method", ["reset_weights", "retrain"])
def test_an_update_straight_after_a_version_was_told(run, method):
    def update(server, prompt):
        tell(server)
        cached(server, prompt)
        server.control("set_weight_version", server.core.get_weight_version())
        server.core.collective_rpc(method=method)
        assert server.control("reset_prefix_cache", False, method == "retrain")
        return rerun(server, prompt), rerun(server, prompt)

    assert run("trained", update, text(70)) == (0, 64)


def test_clones_of_a_process_checkpoint_keep_its_keys_until_a_reset(run):
    def restore(server, prompt):
        keys = server.scheduler.connector._scheduler.keys
        server.core.vllm_config.model_config.enable_sleep_mode = True
        cached(server, prompt)
        launches = [keys.launch]
        for _ in range(2):
            assert server.core.checkpoint_prepare() is None
            server.until(lambda: server.core.checkpoint_state()[0].name == "PREPARED")
            server.core.checkpoint_restore()
            launches.append(keys.launch)
        return rerun(server, prompt), len(set(map(tuple, launches)))

    assert run("small", restore, text(70)) == (64, 3)


def test_a_mismatch_is_replaced_by_the_engines_own_kv(run):
    def mend(server, prompt):
        server.model.weights += 1
        cached(server, prompt)
        server.model.weights -= 1
        with mock.patch.object(server.scheduler.connector._scheduler._verifier, "_share", 1):
            name = server.add(prompt, 300)
            server.until(lambda: server.tokens[name])
        while server.scheduler.connector._scheduler._verifier.open:
            time.sleep(0.05)  # so that the request outlasts its check
            server.step()
        server.finish(name)
        return server.counts["mismatched_blocks"], rerun(server, prompt)

    assert run("small", mend, text(140)) == (2, 128)


def test_a_stalled_daemon_holds_up_no_pause_and_no_follower(run, engines, own_daemon):
    def start(driver, prompt):
        server = driver.server
        cached(server, prompt)
        server.model.delay = lambda: 10
        server.add(text(200), 1)
        names = [server.add([*prompt, n]) for n in range(3)]
        server.until(lambda: loading(server))
        return [name for name in names if name not in loading(server)]

    def go_on(driver, followers):
        driver.server.finish(*followers)
        driver.server.control("pause_generation", "keep", True)
        driver.server.control("resume_scheduler")

    run("roomy", Server.settle)
    followers = engines("roomy").call(start, text(256))
    own_daemon.pause()
    try:
        engines("roomy").call(go_on, followers)
    finally:
        own_daemon.resume()
    run("roomy", Server.settle)


def disown(server, name):
    """As when the request's adapter changes: the next reset leaves it without keys."""
    server.scheduler.connector._scheduler.keys.bypass(
        server.scheduler.requests[name], "changed_adapter"
    )


def test_a_request_that_loses_its_keys_during_its_load_blocks_no_later_reset(run):
    def lose_keys(server, prompt):
        cached(server, prompt)
        server.model.delay = lambda: 5
        name = server.add(prompt)
        server.until(lambda: loading(server))
        disown(server, name)
        during = server.scheduler.reset_connector_cache()
        server.finish(name)
        return during, server.scheduler.reset_connector_cache()

    assert run("small", lose_keys, text(200)) == (False, True)


def test_a_transition_outside_the_table_costs_only_the_cache(run):
    def preempt(server, prompts):
        table = request_state.TRANSITIONS  # the engine's: a global would arrive as a copy
        with mock.patch.dict(table), mock.patch.object(request_state, "log") as log:
            del table[Phase.RUNNING, Phase.LOOKUP]
            names = [server.add(prompt, 100) for prompt in prompts]
            server.until(lambda: server.counts["saves"] == len(prompts))
            assert server.control("reset_prefix_cache", True, False)
            server.finish(*names)
            server.settle()
        return log.error.call_count, server.counts["saves"], server.counts["loads"]

    assert run("roomy", preempt, [text(70), text(70)]) == (1, 2, 0)


def any_phase(server, dice):
    """An unfinished request, chosen so that the short phases get their share."""
    phases = {}
    for state in server.states:
        phases.setdefault(state.phase, []).append(state.request.request_id)
    return dice.choice(dice.choice(list(phases.values())))


def storm(server, seed):
    """Returns what happened, so that the test can see that it was a storm."""
    dice, server.hears_lookups = random.Random(seed), False
    server.model.delay = lambda: dice.choice([0, 0, 1, 3, 12])
    server.model.fails = lambda: dice.random() < 0.15
    stems = [text(330, dice) for _ in range(6)]
    names, prefills, aborted = [], {}, set()
    usual = lookup_queue.LOOKUPS_AHEAD
    for step in range(10_000):
        if step >= 1200 and server.states.transitions.keys() >= TRANSITIONS.keys():
            break
        lookup_queue.LOOKUPS_AHEAD = 2 if step // 300 % 2 else usual  # so that some queue
        # On a busy machine, resets would outrun the daemon's answers, and leave few loads.
        # The wait is short, since a ticket's answer may need the next step's save.
        if step >= 600:
            server.hear_lookups(polls=5)
        if step % 100 == 50:  # a burst, or a quick engine would seldom leave a lookup queued
            names += [server.add(text(dice.randint(100, 200), dice), 1) for _ in range(5)]
        roll = dice.random()
        if roll < 0.2 and len(server.scheduler.requests) < 20:
            prompt = dice.choice(stems)[: dice.randrange(330)] + text(dice.randint(1, 40), dice)
            if dice.random() < 0.3:
                names.append(server.add(prompt, 1, PREFILL))
                prefills[names[-1]] = prompt
            elif dice.random() < 0.1:
                names.append(server.add(prompt, 4, extra={"unkeyable": b""}))
            else:
                names.append(server.add(prompt, dice.randint(1, 50), priority=dice.randrange(3)))
        elif 0.2 < roll < 0.23 and server.scheduler.requests:
            aborted.add(name := dice.choice(loading(server) or list(server.scheduler.requests)))
            server.core.abort_requests([name])
        elif 0.23 < roll < 0.25:
            control, *args = dice.choice([dice.choice(CONTROLS), (reset, True, False)])
            control, args = (tell, []) if dice.random() < 0.1 else (control, args)
            control(server, *args)
        elif 0.25 < roll < 0.28 and list(server.states):
            aborted.add(name := any_phase(server, dice))
            server.core.abort_requests([name])
        elif 0.28 < roll < 0.29 and list(server.states):
            disown(server, any_phase(server, dice))
            server.scheduler.reset_connector_cache()
        server.step()
        # These phases are short, so the aborts above may never meet them.
        for state in [s for s in server.states if s.phase in (Phase.LOAD_ENDED, Phase.QUEUED)]:
            if dice.random() < 0.1:
                aborted.add(name := state.request.request_id)
                server.core.abort_requests([name])
        for name in [name for name in prefills if name in server.ended]:
            prompt, params = prefills.pop(name), server.ended[name].kv_transfer_params
            if params and dice.random() < 0.2:
                server.refuse(params)
            elif params:
                names.append(server.add(prompt, dice.randint(1, 50), params))
    lookup_queue.LOOKUPS_AHEAD = usual
    server.settle()
    assert set(names) - aborted <= set(server.ended)
    for name in prefills.keys() & server.ended.keys():
        server.refuse(server.ended[name].kv_transfer_params)
    server.settle()
    return server.counts, set(server.states.transitions)


@pytest.mark.parametrize(
    ("engine", "seed"), [("small", 1), ("async", 2), ("early", 3), ("window", 5), ("trained", 4)]
)
def test_pages_leases_and_completions_balance_in_a_storm(run, engine, seed):
    counts, transitions = run(engine, storm, seed)
    assert (bool(counts["verified_blocks"]), counts["mismatched_blocks"]) == (
        engine == "trained",
        0,
    )
    assert transitions == set(TRANSITIONS)
    assert counts["hits"] == counts["loads"] + counts["failed_loads"]
    assert 0 < counts[HIT] + counts["handoff_tokens"] <= counts["loaded_tokens"]
    assert min(outcomes(counts).values()) > 0 == counts["missed_tokens:unknown"]
    assert all(counts[what] for what in ("loads", "failed_loads", "saves", "preemptions"))
