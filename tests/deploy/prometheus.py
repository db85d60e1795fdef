"""A real Prometheus, with the configuration in deploy/ made quick and pointed at tests' daemons."""

import json
import shutil
import subprocess
import urllib.error
import urllib.parse

import yaml

from tests.daemons import free_port, wait_until
from tests.deploy.programs import DEPLOY, fetch, program


class Prometheus:
    def __init__(self, folder, targets):
        config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(DEPLOY / "prometheus/kvd-alerts.yml", folder)
        self._address = f"127.0.0.1:{free_port()}"
        self._process = subprocess.Popen(
            [
                program("prometheus"),
                f"--config.file={folder}/prometheus.yml",
                f"--storage.tsdb.path={folder}/data",
                f"--web.listen-address={self._address}",
                "--log.level=warn",
            ]
        )

    def wait_ready(self):
        def ready():
            assert self._process.poll() is None
            try:
                return fetch(f"http://{self._address}/-/ready")
            except OSError:
                return False

        wait_until(ready, "Prometheus")

    def api(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            return json.loads(fetch(url))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def query(self, expression):
        """A list of (labels, value)."""
        results = self.api("query", query=expression)["result"]
        return [(one["metric"], float(one["value"][1])) for one in results]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
