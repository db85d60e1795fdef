# shellcheck shell=bash
# What the builds of the engines' environments share. Source it in the checkout, with the engine's name.

venv=$PWD/.venv-$1
pip=("$venv/bin/python" -m pip --quiet)
unset PYTHONDONTWRITEBYTECODE

install_kvd() {
    # Everything that kvd needs but nixl, which is there already without its CUDA 13 build.
    local needs
    mapfile -t needs < <(sed -n '/^dependencies = \[/,/^]/s/^  "\(.*\)",$/\1/p' pyproject.toml | grep -v '^nixl')
    "${pip[@]}" install --no-compile --no-warn-conflicts "${needs[@]}"
    "${pip[@]}" install --no-deps --editable .
}

# step NAME FILE...: runs the function NAME unless it has succeeded with these files as they are.
step() {
    local stamp=$venv/$1.done wanted
    wanted=$({ pwd; cat "${@:2}"; } | sha256sum)
    if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
        echo "${venv##*/}: $1"
        "$1"
        echo "$wanted" >"$stamp"
    fi
}
