"""fio and LMCache's disk tier, on the same drive."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvd.errors import Unavailable

FIO_SETUPS = {
    "libaio": ["--ioengine=libaio", "--iodepth=32", "--bs=1M"],
    "large blocks": ["--ioengine=libaio", "--iodepth=8", "--bs=4M"],
}
_LMCACHE_CHUNK = 32 << 20  # its default of 256 tokens, of Llama-8B


def fio(file: Path, mode: str, setup: str, offset: int, size: int) -> float:
    """Bytes a second of a direct `read` or `write` of a range, in order. A write ends in a sync."""
    command = ["fio", "--name=kvd", f"--filename={file.name}", f"--rw={mode}", "--direct=1"]
    command += [f"--offset={offset}", f"--size={size}", "--end_fsync=1", "--output-format=json"]
    output = _output_of([*command, *FIO_SETUPS[setup]], file.parent)
    return float(json.loads(output[output.index("{") :])["jobs"][0][mode]["bw_bytes"])


@contextmanager
def fio_writing(file: Path, size: int) -> Iterator[None]:
    """Keep the drive busy with direct writes of a file that `fio` has made."""
    command = ["fio", "--name=kvd", f"--filename={file.name}", "--rw=write", "--direct=1"]
    command += [f"--size={size}", "--time_based", "--runtime=600", *FIO_SETUPS["large blocks"]]
    with subprocess.Popen(command, cwd=file.parent, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def lmcache(folder: Path, size: int, rounds: int) -> float | None:
    """The median bytes a second of `fs_native`'s direct loads, or None without `lmcache`."""
    if not (program := shutil.which("lmcache")):
        return None
    adapter = {"type": "fs_native", "base_path": str(folder / "lmcache"), "use_odirect": True}
    command = [os.path.abspath(program), "bench", "l2", f"--l2-adapter={json.dumps(adapter)}"]
    command += [f"--num-keys={size // _LMCACHE_CHUNK}", f"--data-size-kb={_LMCACHE_CHUNK >> 10}"]
    command += ["--l1-align-bytes=4096", f"--rounds={rounds}", "--format=json", "--output=out"]
    (folder / "lmcache").mkdir()
    _output_of(command, folder)
    sections = json.loads((folder / "out").read_text())["metrics"].values()
    load = next(section for section in sections if section.get("operation") == "Load")
    if load["total_success"] != load["total_keys"]:
        raise Unavailable("LMCache did not load all that it stored; free some space on the drive")
    return float(size / load["duration_p50_ms"] * 1e3)


def _output_of(command: list[str], folder: Path) -> str:
    # LMCache gets huge pages, as kvd's pool does, and reports to nobody.
    env = {
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "LMCACHE_TRACK_USAGE": "false",
        "DO_NOT_TRACK": "1",
    }
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"{command[0]} failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
    return done.stdout
