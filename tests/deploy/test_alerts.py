import yaml

from tests.deploy.programs import DEPLOY, ROOT, run

PROMETHEUS = DEPLOY / "prometheus"


def test_alerts_fire_when_they_should_and_only_then():
    assert "SUCCESS" in run("promtool", "test", "rules", PROMETHEUS / "kvd-alerts.test.yml")


def test_each_alert_has_a_unit_test_and_a_cure():
    (group,) = yaml.safe_load((PROMETHEUS / "kvd-alerts.yml").read_text())["groups"]
    tests = yaml.safe_load((PROMETHEUS / "kvd-alerts.test.yml").read_text())["tests"]
    fired = {c["alertname"] for t in tests for c in t["alert_rule_test"] if c.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in group["rules"]}
    manual = (ROOT / "docs/operations.md").read_text()
    assert [name for name in fired if f"| `{name}` |" not in manual] == []


def test_the_scrape_configuration_is_valid():
    assert "rules found" in run("promtool", "check", "config", PROMETHEUS / "prometheus.yml")


def test_the_one_for_kubernetes_is_valid_but_for_discovery(tmp_path):
    config = yaml.safe_load((PROMETHEUS / "kubernetes.yml").read_text())
    del config["scrape_configs"][0]["kubernetes_sd_configs"]  # Debian builds Prometheus without it
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
    (tmp_path / "config.yml").write_text(yaml.safe_dump(config))
    assert "rules found" in run("promtool", "check", "config", tmp_path / "config.yml")
