#!/usr/bin/env bash
# Boots Debian 12 under qemu, and runs tests/deploy/in_guest.py there: kvd under its real unit.
#
# Needs root, an x86-64 host, and Debian's qemu-system-x86, mmdebstrap and e2fsprogs. The guest is
# emulated and has no network, so any machine can run it, slowly. Debian and kvd's dependencies are
# kept in GUEST_DIR (6 GB) for the next run. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(realpath -m "${GUEST_DIR:-build/guest}")
root=$work/root
pip=("${PYTHON:-.venv/bin/python}" -m pip --quiet)

fail() {
    echo "$0: $1" >&2
    exit 1
}

install_debian() {
    rm -rf --one-file-system "$root"
    mmdebstrap --quiet --variant=apt \
        --include=systemd-sysv,udev,dbus,linux-image-cloud-amd64,python3-venv,prometheus \
        bookworm "$root"
    chroot "$root" systemctl --quiet disable prometheus
    chroot "$root" useradd --no-create-home engine
    chroot "$root" useradd --no-create-home stranger
    touch "$work/debian-ready"
}

guest_python() {
    chroot "$root" env -i /opt/kvd/guest/bin/python "$@"
}

# From outside the guest, where it is not emulated.
install_kvd() {
    local install=(guest_python -m pip --quiet install --no-index --find-links /wheels)
    rm -rf "$root/src" "$root"/wheels/kvd-*
    mkdir "$root/src"
    git ls-files -z --cached --others --exclude-standard |
        tar --null --ignore-failed-read -cT - | tar -xC "$root/src"
    "${pip[@]}" wheel --no-deps --wheel-dir "$root/wheels" "$root/src"
    if ! cmp -s pyproject.toml "$work/pyproject.toml"; then
        # redis needs async-timeout on Debian's Python, which pip cannot tell from out here.
        "${pip[@]}" download --dest "$root/wheels" --python-version 3.11 --only-binary :all: \
            "$root"/wheels/kvd-* async-timeout pytest "$("${pip[@]}" freeze | grep '^torch==')"
        chroot "$root" python3 -m venv /opt/kvd/guest
        "${install[@]}" kvd pytest
        cp pyproject.toml "$work"
        rm "$root"/wheels/torch-*
    fi
    "${install[@]}" --force-reinstall --no-deps kvd
    ln -sf /opt/kvd/guest/bin/kvd "$root/usr/local/bin/kvd"
    rm -rf "$root/var/cache/kvd"
}

boot() {
    printf '%s\n' "$@" >"$root/src/arguments"
    cat >"$root/etc/systemd/system/checks.service" <<'UNIT'
[Unit]
Wants=dbus.service systemd-logind.service
After=dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
WorkingDirectory=/src
ExecStart=sh -c '/opt/kvd/guest/bin/python -m pytest --noconftest -v --color=no --tb=short \
    -W ignore --durations=0 @arguments; echo "guest exit status $?"; sleep 1'
StandardOutput=tty
UNIT
    rm -f "$work/disk"
    mke2fs -q -t ext4 -d "$root" "$work/disk" 4G
    nice timeout --foreground 3600 qemu-system-x86_64 -accel tcg -cpu max -smp 1 -m 3G \
        -nodefaults -nic none -display none -no-reboot -serial stdio \
        -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" \
        -kernel "$root/vmlinuz" -initrd "$root/initrd.img" \
        -append "root=/dev/vda rw console=ttyS0 quiet panic=-1 cryptomgr.notests mitigations=off \
            systemd.show_status=0 systemd.unit=checks.service" </dev/null | tee "$work/console"
    rm -f "$work/disk"
}

[[ $EUID = 0 ]] || fail "building the guest needs root; run this with sudo"
for program in qemu-system-x86_64 mmdebstrap mke2fs; do
    command -v $program >/dev/null ||
        fail "$program is missing; run: apt-get install qemu-system-x86 mmdebstrap e2fsprogs"
done
mkdir -p "$work"
[[ -e $work/debian-ready ]] || install_debian
install_kvd
boot tests/deploy/in_guest.py "$@"
grep -q 'guest exit status 0' "$work/console" || fail "a check failed; see $work/console"
