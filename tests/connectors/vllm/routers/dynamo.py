"""Dynamo's real indexer. It listens on every address, so it gets a network namespace of its own.

Events reach it through Unix sockets, and this file, run inside, relays HTTP calls from a pipe.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

PORT = 8090  # nothing else is in its namespace
SALT = "dynamo-cache-salt:"  # its workers give vLLM each salt with this before it


class Indexer:
    def __init__(self, log):
        folder = Path(sys.prefix) / "dynamo"
        assert folder.exists(), "run scripts/build-vllm.sh"
        unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
        loopback = ["ip", "link", "set", "lo", "up"]
        if not shutil.which("unshare") or subprocess.run([*unshare, *loopback]).returncode:
            pytest.skip("Dynamo's indexer needs a network namespace: unshare and ip must work")
        self.log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [*unshare, sys.executable, "-P", __file__],
                env=os.environ | {"PYTHONPATH": str(folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                text=True,
                start_new_session=True,
            )

    def post(self, path, **body):
        print(json.dumps([path, {"model_name": "m", **body}]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, self.log.read_text()[-3000:]
        return json.loads(reply)

    def query(self, instance, prompt):
        """The leading tokens that `gpu`, `cpu` and `disk` reach. Each includes those before it."""
        salt = prompt.salt and prompt.salt.removeprefix(SALT)
        body = {"token_ids": prompt.tokens, "lora_name": prompt.lora, "cache_salt": salt}
        found = self.post("query", **body)["instances"].get(str(instance), {})
        return tuple(found.get(tier, 0) for tier in ("gpu", "cpu", "disk"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()


def relay():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    command = [sys.executable, "-m", "dynamo.indexer", f"--port={PORT}"]
    indexer = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    while indexer.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", PORT)):
                break
        time.sleep(0.05)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        for path, body in map(json.loads, sys.stdin):
            url, headers = f"http://127.0.0.1:{PORT}/{path}", {"Content-Type": "application/json"}
            request = urllib.request.Request(url, json.dumps(body).encode(), headers)
            with opener.open(request) as reply:
                print(json.dumps(json.load(reply)), flush=True)
    finally:
        indexer.kill()


if __name__ == "__main__":
    relay()
