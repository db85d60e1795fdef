"""Real Redis and Valkey servers for tests, on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.daemons import free_port, wait_until

TOOLS = Path(__file__).parents[3] / ".venv-tools" / "bin"
INSTALL = {
    "redis-server": "apt-get install redis-server",
    "valkey-server": "micromamba create -p .venv-tools -c conda-forge valkey-server",
}


def find_program(name=None):
    """The path of that server, or of either. Skips the test if there is none."""
    names = [name] if name else list(INSTALL)
    for one in names:
        if path := shutil.which(one, path=f"{os.environ.get('PATH', '')}{os.pathsep}{TOOLS}"):
            return path
    pytest.skip(f"{' or '.join(names)} is not installed; run `{INSTALL[names[0]]}`")


class Server:
    """One server that keeps nothing on disk. Give `url` to a daemon; `client` is redis-py's.

    `tls` is the paths of (certificate, key, authority). Other keywords are the server's options.
    """

    def __init__(self, program=None, *, password=None, tls=None, start=True, **options):
        self.program = find_program(program)
        self.folder = Path(tempfile.mkdtemp(prefix="kvd-directory-"))
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.options = {"bind": "127.0.0.1", "port": self.port, "save": "", "dir": self.folder}
        secure = {}
        if password:
            self.options["requirepass"] = password
        if tls:
            certificate, key, authority = tls
            self.url = f"rediss://127.0.0.1:{self.port}?ssl_ca_certs={authority}"
            self.options |= {
                "port": 0,
                "tls_port": self.port,
                "tls_cert_file": certificate,
                "tls_key_file": key,
                "tls_ca_cert_file": authority,
                "tls_auth_clients": "optional",
            }
            secure = {"ssl_ca_certs": authority, "ssl_certfile": certificate, "ssl_keyfile": key}
            secure["ssl_check_hostname"] = False
        self.options |= options
        self.client = redis.Redis(
            "127.0.0.1",
            self.port,
            password=password,
            ssl=bool(tls),
            retry=Retry(NoBackoff(), 0),
            socket_timeout=60,
            **secure,
        )
        self.process = None
        if start:
            try:
                self.start()
            except BaseException:
                self.close()
                raise

    def arguments(self):
        words = []
        for name, value in self.options.items():
            values = value if isinstance(value, tuple) else [value]
            words += ["--" + name.replace("_", "-"), *map(str, values)]
        return words

    def start(self):
        words = self.arguments()
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen([self.program, *words], stdout=log, stderr=log)

        def answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            try:
                return self.client.ping()
            except redis.ConnectionError:
                return False

        wait_until(answers, "the server")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        """On the same port, and empty."""
        self.kill()
        self.start()

    def pause(self):
        """It takes connections, and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def wipe(self):
        self.client.flushall()

    def keys(self):
        return self.client.keys("*")

    def close(self):
        self.kill()
        self.client.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Sentinel(Server):
    """A Sentinel that watches nothing."""

    def arguments(self):
        file = self.folder / "sentinel.conf"
        file.write_text(f"bind 127.0.0.1\nport {self.port}\n")
        return [file, "--sentinel"]


class ServerCluster:
    """A Valkey Cluster of primaries, in `servers`. It takes about two seconds to form."""

    def __init__(self, program="valkey-server", size=3):
        self.servers = []
        try:
            for _ in range(size):
                self.servers.append(
                    Server(program, cluster_enabled="yes", cluster_port=free_port())
                )
            self._form()
        except BaseException:
            self.close()
            raise
        self.url = self.servers[0].url

    def _form(self):
        size = len(self.servers)
        for i, server in enumerate(self.servers):
            command = server.client.execute_command
            command("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
            command("CLUSTER", "ADDSLOTSRANGE", 16384 * i // size, 16384 * (i + 1) // size - 1)
            for other in self.servers[:i]:
                command("CLUSTER", "MEET", "127.0.0.1", other.port, other.options["cluster_port"])
        self.wait_ready()

    def wait_ready(self):
        def formed(server):
            return server.client.execute_command("CLUSTER INFO")["cluster_state"] == "ok"

        wait_until(lambda: all(map(formed, self.servers)), "the cluster to form")

    def wipe(self):
        for server in self.servers:
            server.wipe()

    def keys(self):
        return [key for server in self.servers for key in server.client.keys("*")]

    def close(self):
        for server in self.servers:
            server.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
