# Sourced by the other scripts. `ensure_venv [EXTRAS]` makes .venv if needed and installs the
# project into it, again whenever pyproject.toml has changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"

ensure_venv() {
    local extras=${1:-} python
    local stamp="$venv/installed-${extras:-core}"
    cmp -s "$root/pyproject.toml" "$stamp" && return
    if [ ! -x "$venv/bin/pip" ]; then
        for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python} ""; do
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        if [ -z "$python" ]; then
            echo "p2p-gnb needs Python 3.11 or newer: install it, or set PYTHON to its path" >&2
            exit 2
        fi
        "$python" -m venv "$venv"
    fi
    echo "Installing p2p-gnb into $venv; this happens once." >&2
    "$venv/bin/python" -m pip install --quiet --editable "$root${extras:+[$extras]}" >&2
    cp "$root/pyproject.toml" "$stamp"
}
