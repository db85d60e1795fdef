"""The manual's examples and commands, as they stand on the page."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from kvd.geometry import limits
from tests.blocks import group_of, model_of, put
from tests.daemons import Daemon

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.S | re.M)


def test_the_readme_example():
    (example,) = code_blocks("README.md", "python")
    with Daemon() as daemon:
        command = [sys.executable, "-c", example + "print(hits)"]
        assert (
            subprocess.check_output(command, env=os.environ | {"KVD_SOCKET": daemon.socket})
            == b"3\n"
        )
        assert daemon.metric("kvd_transfer_bytes_total", op="get") == 3 * (2 << 20)


def test_the_example_that_follows_a_node(daemon, client, name):
    (example,) = code_blocks("docs/events.md", "python")
    exec(example, names := {})
    model = model_of(name, full=group_of(0))
    put(daemon, model, [b"a", b"b"], "full")
    with closing(names["follow"](client, model)) as views:
        assert next(views) == {("pool", "full", b"a"), ("pool", "full", b"b")}
        client.remove(model, [b"a"])
        assert next(view for view in views if len(view) != 2) == {("pool", "full", b"b")}


def test_the_grpcurl_calls(daemon):
    path = f"{os.environ['PATH']}{os.pathsep}{ROOT / '.venv-tools/bin'}"
    if not shutil.which("grpcurl", path=path):
        pytest.skip("grpcurl is not installed")
    commands, output = ("".join(code_blocks("docs/protocol.md", kind)) for kind in ("sh", "json"))
    env = os.environ | {"KVD_SOCKET": daemon.socket, "PATH": path}
    # Here the stream is cut off once it has said enough, however long that takes.
    script = ["sh", "-ec", commands.replace("-max-time 2", "-max-time 200")]
    with subprocess.Popen(
        script, env=env, text=True, stdout=subprocess.PIPE, start_new_session=True
    ) as run:
        try:
            assert run.stdout.read(len(output)) == output
        finally:
            os.killpg(run.pid, signal.SIGKILL)


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_paths_and_make_targets_exist(page):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []
    paths = re.findall(r"(?<![\w/.-])(?:kvd|tests|scripts|deploy|proto|examples)/[\w/.*-]*", text)
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("./")))] == []
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^)make ([a-z-]+)", text, re.M)) <= set(targets)


def test_the_readme_links_to_every_page():
    index = (ROOT / "README.md").read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in index] == []


def test_the_stated_limits_are_the_real_ones():
    stated = (ROOT / "docs/client.md").read_text().partition("## Limits")[2]
    for name in ("KEYS", "PAGES", "TENSORS", "PAGES_PER_BLOCK", "LAYERS", "BLOCK_TOKENS", "SHARDS"):
        assert f"{getattr(limits, f'MAX_{name}'):,}" in stated
