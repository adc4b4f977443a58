#!/usr/bin/env bash
# Runs the tests; ARGS go to pytest. Those that need what this machine lacks are skipped, and listed.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/venv.sh"
ensure_venv test
cd "$root"
"$venv/bin/python" -m compileall -q p2p_gnb  # once, not in each of the many processes started
"$venv/bin/python" -c "import p2p_gnb.analyses.trees.fitting"  # likewise its kernels
export OPENBLAS_NUM_THREADS=1  # many peers at once would each start a thread for every core
# Peers write and flush many small files, which costs far less in memory.
if [ -z "${TMPDIR:-}" ] && [ -w /dev/shm ] &&
    [ "$(df -Pk /dev/shm | awk 'NR == 2 {print $4}')" -gt 2000000 ]; then
    export TMPDIR=/dev/shm
fi
# A woken thread then waits its turn, and does not interrupt the one that holds the lock it needs.
chrt --batch --pid 0 $$ 2>/dev/null || true
exec "$venv/bin/python" -m pytest --numprocesses 4 --dist worksteal "$@"
