#!/bin/sh
# Installs kvd from a wheel and from a git URL, outside the checkout, and serves a block with each.
# It tests what is committed.
set -eu
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
daemon=
trap '[ -z "$daemon" ] || kill "$daemon"; rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv venv
nvidia-smi -L >/dev/null 2>&1 || venv/bin/pip install -q torch==2.13.0
git clone -q "$repo" source
venv/bin/pip wheel -q --no-deps ./source
rm -rf source

export KVD_SOCKET="$work/kvd.sock"
for source in "$work"/kvd-*.whl "git+file://$repo"; do
    venv/bin/pip install -q "$source"
    venv/bin/kvd serve --pool-size 64MiB --metrics-listen off &
    daemon=$!
    until [ -S "$KVD_SOCKET" ]; do kill -0 "$daemon"; sleep 0.2; done
    sed -n '/^```python$/,/^```$/{/```/!p}' "$repo/README.md" | venv/bin/python
    venv/bin/kvd status | grep llama
    kill "$daemon"
    wait "$daemon"
    daemon=
    venv/bin/pip uninstall -q -y kvd
done
