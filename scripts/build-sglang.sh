#!/usr/bin/env bash
# Builds .venv-sglang: the real SGLang engine on a CPU, with kvd installed beside it.
#
# SGLang's wheel asks for CUDA builds of torch and of its kernels. This installs it without them,
# and the tests choose its pure-torch attention. The scheduler and its caches are untouched.
# A finished build is reused until this script changes.
set -euo pipefail
cd "$(dirname "$0")/.."

SGLANG=1.0.1
TORCH=2.13.0
TORCHVISION=0.28.0 # the release for that torch
. scripts/engine-venv.sh sglang

build_engine() {
    rm -rf "$venv"
    "${PYTHON:-python3}" -m venv "$venv"
    # Those of SGLang's requirements that a text model on a CPU imports.
    "${pip[@]}" install --no-compile "torch==$TORCH" transformers==5.19.0 tokenizers==0.23.2 \
        numba==0.65.1 openai==2.8.0 openai-harmony==0.0.4 apache-tvm-ffi==0.1.11 'pillow<13' \
        aiohttp dill distro einops fastapi gguf IPython loguru 'meteorjson<4' msgspec ninja \
        nvidia-ml-py partial_json_parser psutil pybase64 python-dateutil python-multipart pyzmq \
        requests scipy sentencepiece setproctitle tiktoken uvicorn watchfiles zstandard \
        cloudpickle jsonschema soundfile pytest pytest-timeout
    "${pip[@]}" install --no-compile --no-deps "sglang==$SGLANG" "torchvision==$TORCHVISION" \
        triton compressed-tensors==0.18.0 xgrammar==0.2.9 nixl==1.5.1 nixl-cu12==1.5.1

    local packages
    packages=$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')
    # PyPI's torchvision is built for CUDA, so the operators that this file describes are missing.
    : >"$packages/torchvision/_meta_registrations.py"
    # SGLang imports its compiled kernels by name, even where it will not call them.
    cat >"$packages/sgl_kernel.py" <<'PYTHON'
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built for this CPU engine")

    return missing
PYTHON
}

step build_engine scripts/build-sglang.sh
step install_kvd pyproject.toml scripts/engine-venv.sh
