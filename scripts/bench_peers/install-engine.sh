#!/usr/bin/env bash
# Puts the newest vLLM that LMCache runs on into .venv-peers/engine, with .venv-vllm's CPU kernels.
set -euo pipefail
cd "$(dirname "$0")/../.."

VLLM=0.32.0
engine=.venv-peers/engine

[[ $(cat "$engine/ready" 2>/dev/null) != "$VLLM" ]] || exit 0
echo "installing vLLM $VLLM in $engine ..."
rm -rf "$engine"
.venv-peers/bin/python -m pip --quiet install --no-compile --no-deps --target "$engine" "vllm==$VLLM"
find "$engine" -name '*.so' -delete # they are for CUDA
.venv-vllm/bin/python - "$engine/vllm" <<'PYTHON'
import sys
from pathlib import Path

from scripts.vllm_cpu_kernels import SITE, edit, install

package = Path(sys.argv[1])
install((SITE / "vllm/cpu_kernels.so").resolve(), package)
# Without Triton, this release calls its slot-mapping kernel with an older list of arguments.
edit(
    package / "utils/cpu_triton_utils.py",
    r"(    block_size: int,\n)(    slot_mapping: .*\n)    KV_CACHE_BLOCK_SIZE.*\n.*\n",
    r"\2\1",
)
edit(package / "utils/cpu_triton_utils.py", r"    if BLOCKS_PER_KV_BLOCK != 1:\n.*\n", "")
PYTHON
echo "$VLLM" >"$engine/ready"
