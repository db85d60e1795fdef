#!/usr/bin/env bash
# Measures kvd beside its peers, and writes the performance page's table and chart. See --help.
#
# The peers need Debian's libibverbs1 and iproute2, and the right to make namespaces with unshare.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE

if [[ ! -x .venv/bin/python ]]; then
    echo "bench-peers: there is no .venv; run 'make bench', which makes it" >&2
    exit 1
fi
exec .venv/bin/python -m scripts.bench_peers "$@"
