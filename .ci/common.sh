# shellcheck shell=bash
# What `run` and `lint` share. Each sources it from the root of the repository.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/tracing-gpu
export BROWSER_PYTHON=$cache/python/bin/python
export CARGO_INCREMENTAL=0

step() {
    printf '\n== [%d:%02d] %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*"
    "$@"
}

apt_install() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    local as_root=()
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes "$@"
}

conda_install() {
    local prefix=$1
    shift
    [[ -f $prefix/.complete ]] && return
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "$@"
    touch "$prefix/.complete"
}
