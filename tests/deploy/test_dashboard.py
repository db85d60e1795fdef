"""A real Prometheus scrapes two real daemons at work, and answers the dashboard's queries."""

import json
import math
import re
import time
from types import SimpleNamespace

import pytest
import torch

import kvd
from kvd.protocol.wire import model_message
from kvd.v1 import kvd_pb2 as pb
from tests import oracle
from tests.daemons import Daemon, free_port, wait_until
from tests.deploy.programs import DEPLOY, ROOT, fetch, program
from tests.deploy.prometheus import Prometheus
from tests.peer.directory.servers import Server

DASHBOARD = json.loads((DEPLOY / "grafana/kvd.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
POOL = 8 << 20
MODEL = kvd.Model("m", block_tokens=16, layers=4, kv_heads=8, head_dim=64, dtype=torch.float32)
KV = oracle.whole_kv(4, 64, 8, 64)  # four blocks, 1 MiB


def work(first, second, salt):
    """A bit of everything, in which an engine of `first` loads three of every five tokens."""
    workers = oracle.deployment(MODEL, page_count=4)
    with kvd.connect(first.socket, timeout=60) as a, kvd.connect(second.socket, timeout=60) as b:
        for index in range(12):  # more than the pool holds
            prompt = b"%b%d" % (salt, index)
            keys = oracle.put_all(a, workers, KV, prompt)
        absent = MODEL.keys(list(range(64)), salt=b"absent")
        assert [a.lookup(MODEL, one) for one in (keys, keys, absent)] == [4, 4, 0]
        with a.lease(MODEL, keys) as lease:
            b.pull(MODEL, keys, lease.ticket).result(60).release()
        assert oracle.all_read(b, workers, KV, prompt)
        b.pull(MODEL, absent).result(60).release()
        with workers[0].attach(a) as cache, pytest.raises(kvd.Miss):
            cache.get(absent, range(4)).result(60)
    tokens = pb.Tokens(hit={"pool": 20, "disk": 10}, handoff=99, missed={"evicted": 20})
    first.call("Report", pb.ReportRequest(model=model_message(MODEL), tokens=tokens))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    program("prometheus")

    def node():
        peer = f"127.0.0.1:{free_port()}"
        disk = {"disk_path": tmp_path_factory.mktemp("drive"), "disk_size": "64MiB"}
        return Daemon(
            pool_size="8MiB", peer_listen=peer, directory=directory.url, start=False, **disk
        )

    with Server() as directory, node() as first, node() as second:
        targets = [daemon.flags["metrics_listen"] for daemon in (first, second)]
        with Prometheus(tmp_path_factory.mktemp("prometheus"), targets) as prometheus:

            def wait_for_scrapes():
                fresh = f"timestamp(kvd_pool_capacity_bytes) > {time.time()}"
                wait_until(lambda: len(prometheus.query(fresh)) == 2, "a scrape of each daemon")

            first.launch()
            second.launch()
            for process in (first, second, prometheus):
                process.wait_ready()
            # A rate takes two samples, and some series appear only at their first use.
            for salt in (b"a", b"b"):
                work(first, second, salt)
                wait_for_scrapes()
            yield SimpleNamespace(prometheus=prometheus, targets=targets)


def answers(site, title, instance=".+"):
    """What Grafana would get for each query of a panel."""
    values = {"$instance": instance, "$__rate_interval": "10m", "$__range": "10m"}
    return [
        site.prometheus.query(re.sub(r"\$\w+", lambda name: values[name[0]], target["expr"]))
        for target in PANELS[title]["targets"]
    ]


def exported(site):
    pages = "".join(fetch(f"http://{target}/metrics") for target in site.targets)
    return set(re.findall(r"^# TYPE (\w+)", pages, re.M))


@pytest.mark.parametrize("title", PANELS)
def test_every_query_has_data(site, title):
    for target, series in zip(PANELS[title]["targets"], answers(site, title), strict=True):
        assert any(math.isfinite(value) for _, value in series), target["expr"]
        legend = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        assert all(legend <= set(labels) for labels, _ in series), target["expr"]


def test_the_figures_are_those_of_the_work(site):
    def figure(title, instance=".+"):
        return sum(value for _, value in answers(site, title, instance)[0])

    assert figure("Hit rate", site.targets[0]) == pytest.approx(0.6, abs=0.05)
    assert figure("Memory") == figure("Pool by state") == 2 * POOL
    assert figure("Memory", site.targets[1]) == POOL
    assert figure("Nodes not serving") == 0


def test_the_node_menu_lists_the_daemons(site):
    (menu,) = (one for one in DASHBOARD["templating"]["list"] if one["name"] == "instance")
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", menu["query"]).groups()
    assert set(site.prometheus.api(f"label/{label}/values", **{"match[]": series})) == {
        *site.targets
    }


def test_alerts_use_series_that_exist_and_none_fires(site):
    (group,) = site.prometheus.api("rules")["groups"]
    for rule in group["rules"]:
        assert (rule["health"], rule["state"] == "firing") == ("ok", False), rule
        if (
            "vllm:" in rule["query"]
        ):  # an engine's, which tests/connectors/vllm/scheduler/test_verify.py checks
            continue
        selectors = re.findall(r"\b(?:kvd_\w+|process_\w+|up)\b(?:{.*?})?", rule["query"])
        assert selectors and all(map(site.prometheus.query, selectors)), rule["query"]


def test_the_manual_lists_every_metric_and_no_other(site):
    pages = ((ROOT / f"docs/{name}.md").read_text() for name in ("operations", "disk"))
    table = "".join(page.split("## Metrics\n")[1] for page in pages)
    listed = set(re.findall(r"`(kvd_\w+)`", table))
    assert listed == {name for name in exported(site) if name.startswith("kvd_")}
