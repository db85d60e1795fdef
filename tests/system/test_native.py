"""The cache of compiled code."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import kvd

PACKAGE = Path(kvd.__file__).parent


def test_the_cache_key_covers_every_file_that_compiled_code_imports(tmp_path):
    """Guards against a copy that ran with the column numbers of an older `geometry/plan.py`."""
    pairs = set()
    for path in PACKAGE.rglob("*.py"):
        if "\n@compiled\n" in (text := path.read_text()):
            for module in re.findall(r"^from kvd\.([\w.]+) import", text, re.M):
                file = Path(module.replace(".", "/"))
                file = file / "__init__.py" if (PACKAGE / file).is_dir() else f"{file}.py"
                pairs.add((path.relative_to(PACKAGE).parts[0], str(file)))
    assert ("copy", "geometry/plan.py") in pairs
    shutil.copytree(PACKAGE, tmp_path / "kvd", ignore=shutil.ignore_patterns("__pycache__"))
    script = f"""
from pathlib import Path
from kvd.system.native import _cache_folder
folder = _cache_folder.__wrapped__
for package, file in {sorted(pairs)}:
    before = folder(Path("kvd", package).resolve())
    with open(Path("kvd", file), "a") as source:
        source.write("# changed")
    assert folder(Path("kvd", package).resolve()) != before, file
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
