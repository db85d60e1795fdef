#!/bin/sh
# Generates kvd/v1 from proto/, or with --check, fails if the two differ.
# The generator is the oldest that kvd supports: stubs from a newer one refuse older runtimes.
set -eu
cd "$(dirname "$0")/.."
if ! .venv-proto/bin/python -c 'import grpc_tools' 2>/dev/null; then
    "${PYTHON:-python3}" -m venv .venv-proto
    .venv-proto/bin/pip install -q grpcio-tools==1.62.3 'setuptools<81'
fi
out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
.venv-proto/bin/python -W ignore -m grpc_tools.protoc -Iproto \
    --python_out="$out" --pyi_out="$out" --grpc_python_out="$out" proto/kvd/v1/*.proto
echo '"""Generated from proto/kvd/v1 by `make stubs`."""' >"$out/kvd/v1/__init__.py"
if [ "${1:-}" = --check ]; then
    diff -r -x __pycache__ "$out/kvd/v1" kvd/v1 || { echo 'Run `make stubs`.' >&2; exit 1; }
else
    cp "$out"/kvd/v1/* kvd/v1/
fi
