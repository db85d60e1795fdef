#!/bin/sh
# Runs the tests on a GPU, then the benchmark. It needs no network and no nixl.
#
# $PYTHON must have a CUDA build of torch, which brings Triton. The other dependencies are its own,
# or those that `scripts/test-gpu.sh --fetch [PYTHON_VERSION]` has put in build/gpu-packages.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
packages=$PWD/build/gpu-packages

if [ "${1:-}" = --fetch ]; then
    rm -rf "$packages"
    # Markers are dropped: pip would judge them by this Python, not by the GPU machine's.
    sed -n '/^dependencies = \[/,/^]/s/^ *"\([^";]*\).*/\1/p' pyproject.toml |
        grep -v -e '^nixl' -e '^torch' |
        "$python" -m pip install -q --no-compile --target "$packages" --only-binary=:all: \
            ${2:+--python-version "$2"} -r /dev/stdin pytest pytest-timeout exceptiongroup
    exit
fi

# kvd runs from the checkout. This record is where it looks up its own version.
mkdir -p "$packages/kvd-0.dist-info"
sed -n 's/^version = "\(.*\)"/Name: kvd\nVersion: \1/p' pyproject.toml \
    >"$packages/kvd-0.dist-info/METADATA"
export PYTHONPATH="$PWD:$packages${PYTHONPATH:+:$PYTHONPATH}"
"$python" -c 'import kvd.daemon.server, pytest, pytest_timeout' || {
    echo "Dependencies are missing. Run \`$0 --fetch\` where there is a network." >&2
    exit 1
}
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || {
    echo "$python sees no GPU. Set PYTHON to one that has a CUDA build of torch." >&2
    exit 1
}
"$python" -m pytest -q tests/gpu "$@"
"$python" -m kvd bench gpu
