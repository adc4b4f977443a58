#!/usr/bin/env bash
# Runs the tests; ARGS go to pytest. Those that need what this machine lacks are skipped, and listed.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
ensure_venv test
cd "$root"
"$venv/bin/python" -m compileall -q p2p_gnb  # once, not in each of the many processes started
export OPENBLAS_NUM_THREADS=1  # many peers at once would each start a thread for every core
exec "$venv/bin/python" -m pytest --numprocesses 4 --dist worksteal "$@"
