#!/bin/sh
# Installs kvd from a wheel made of an sdist and from a git URL, outside the checkout, and serves a
# block with each, from a first start that compiles nothing. It tests what is committed.
set -eu
repo=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
daemon=
trap '[ -z "$daemon" ] || kill "$daemon"; rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv venv
nvidia-smi -L >/dev/null 2>&1 || venv/bin/pip install -q torch==2.13.0
# As beside an engine, the numba that is installed is not the one that the build takes.
venv/bin/pip install -q build numba==0.65.0
git clone -q "$repo" source
venv/bin/python -m build --outdir . source >build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source

export KVD_SOCKET="$work/kvd.sock"
for source in "$work"/kvd-*.whl "git+file://$repo"; do
    venv/bin/pip install -q "$source"
    CACHE_DIRECTORY="$work/cache" XDG_CACHE_HOME="$work/cache" venv/bin/kvd serve \
        --pool-size 64MiB --metrics-listen off --disk-path "$work/disk" --disk-size 256MiB 2>log &
    daemon=$!
    until [ -S "$KVD_SOCKET" ]; do kill -0 "$daemon" || { cat log; exit 1; }; sleep 0.2; done
    sed -n '/^```python$/,/^```$/{/```/!p}' "$repo/README.md" | venv/bin/python
    venv/bin/kvd flush
    venv/bin/kvd status | grep llama
    cat log
    if grep -q /numba/ "/proc/$daemon/maps" || [ -e cache/machine-code ]; then
        echo "the first start ran the compiler" >&2
        exit 1
    fi
    kill "$daemon"
    wait "$daemon"
    daemon=
    venv/bin/pip uninstall -q -y kvd
    rm -rf disk
done
