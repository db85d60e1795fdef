#!/usr/bin/env bash
# Installs the peers in .venv-peers, which is reused until their versions below change.
set -euo pipefail
cd "$(dirname "$0")/../.."

TORCH=torch==2.13.0
MOONCAKE=mooncake-transfer-engine-non-cuda==0.3.13.post1
LMCACHE=lmcache==0.5.7.post1
venv=.venv-peers
wanted="$TORCH $MOONCAKE $LMCACHE"
install=("$venv/bin/python" -m pip --quiet install --no-compile --no-warn-conflicts)

[[ $(cat "$venv/ready" 2>/dev/null) != "$wanted" ]] || exit 0
echo "installing the peers in $venv ..."
"${PYTHON:-python3}" -m venv "$venv"
"${install[@]}" --no-deps "$LMCACHE"
# All that LMCache asks for, but CUDA and the clients of cloud storage.
mapfile -t needs < <(sed -n 's/^Requires-Dist: //p' "$venv"/lib/*/site-packages/lmcache-*/METADATA |
    grep -vE 'extra ==|^(cupy|cuda-|cufile|google-|awscrt|pytest)')
"${install[@]}" "$TORCH" "$MOONCAKE" "${needs[@]}"
if ! "$venv/bin/python" -c 'import mooncake.store'; then
    echo "Mooncake does not load; install the library named above (Debian: libibverbs1)" >&2
    exit 1
fi
echo "$wanted" >"$venv/ready"
