#!/bin/sh
# Runs the checks that need a GPU. It needs no network and no nixl.
#
#   scripts/test-gpu.sh [PART...] [OPTIONS FOR PYTEST]    by default $PARTS, or else all
#   scripts/test-gpu.sh --fetch                           where there is a network
#
# $PYTHON must have a CUDA build of torch, pytest, pytest-timeout and kvd's dependencies, but for
# the few small ones that --fetch puts in build/gpu-packages.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
packages=$PWD/build/gpu-packages
all="routes layouts ipc users order kill targets"
seconds=470 # for each part

if [ "${1:-}" = --fetch ]; then
    rm -rf "$packages"
    # All are pure Python. These releases of gRPC's work with any later grpcio and protobuf.
    "$python" -m pip install -q --no-deps --no-compile --target "$packages" \
        cachetools redis webencodings grpcio-health-checking==1.62.3 grpcio-reflection==1.62.3
    # These are compiled, and the GPU's machine may have another Python than this one.
    for version in 3.10 3.11 3.12 3.13 3.14; do
        "$python" -m pip download -q --only-binary :all: --python-version $version \
            --dest "$packages/wheels" jh2 pydantic xxhash
    done
    exit
fi

parts=
while [ $# -gt 0 ] && [ "${1#-}" = "$1" ]; do
    parts="$parts $1"
    shift
done
parts=${parts:-${PARTS:-$all}}
for part in $parts; do
    case " $all " in
    *" $part "*) ;;
    *) echo "There is no part '$part'. Choose from: $all" >&2 && exit 2 ;;
    esac
done

# kvd runs from the checkout. This record is where it looks up its own version.
mkdir -p "$packages/kvd-0.dist-info"
sed -n 's/^version = "\(.*\)"/Name: kvd\nVersion: \1/p' pyproject.toml \
    >"$packages/kvd-0.dist-info/METADATA"
compiled=$packages/$("$python" -c 'import sys; print(sys.implementation.cache_tag)')
export PYTHONPATH="$PWD:$packages:$compiled${PYTHONPATH:+:$PYTHONPATH}"
unset PYTHONDONTWRITEBYTECODE # each part starts many processes
if [ -d "$packages/wheels" ] && ! "$python" -c 'import jh2, pydantic, xxhash' 2>/dev/null; then
    "$python" -m pip install -q --no-index --find-links "$packages/wheels" --no-compile \
        --target "$compiled" jh2 pydantic xxhash
fi
"$python" -c 'import kvd.daemon.config.loading, kvd.daemon.server, pytest, pytest_timeout' || {
    echo "That module is missing. Install it, or run \`$0 --fetch\` where there is a network." >&2
    exit 1
}
"$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || {
    echo "$python sees no GPU. Set PYTHON to one that has a CUDA build of torch." >&2
    exit 1
}

run() {
    part=$1
    shift
    case $part in
    targets) set -- kvd bench gpu ;;
    ipc) set -- pytest -q -rs tests/gpu/test_sharing.py "$@" ;;
    order) set -- pytest -q -rs tests/gpu/test_ordering.py "$@" ;;
    kill) set -- pytest -q -rs tests/gpu/test_processes.py "$@" ;;
    *) set -- pytest -q -rs "tests/gpu/test_$part.py" "$@" ;;
    esac
    # An interrupt lets it stop its daemons.
    timeout --foreground --verbose --signal=INT --kill-after=10 $seconds "$python" -m "$@"
}

failed=
for part in $parts; do
    echo "== $part"
    run "$part" "$@" || failed="$failed $part"
done
[ -z "$failed" ] || {
    echo "Failed:$failed" >&2
    exit 1
}
