"""Run the tests; ARGS go to pytest. A test is skipped if this machine lacks what it needs."""

import os
import shutil
import sys
from contextlib import suppress

from environment import PYTHON, ROOT, become, call, ensure

ensure("test")
os.chdir(ROOT)
call(PYTHON, "-m", "compileall", "-q", "p2p_gnb")  # once, not in each of the many processes started
call(PYTHON, "-c", "import p2p_gnb.analyses.trees.fitting")  # likewise its kernels
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # many peers would each start a thread for every core
os.environ["PYTHONUTF8"] = "1"  # for the tests' own files on Windows; conftest.py spares commands
if sys.platform == "linux":
    # Peers write and flush many small files, which costs far less in memory.
    if os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > 2e9:
        os.environ["TMPDIR"] = os.environ.get("TMPDIR") or "/dev/shm"
    # A woken thread then waits its turn, and does not interrupt the one that holds its lock.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
become("-m", "pytest", "--numprocesses", 4, "--dist", "worksteal", *sys.argv[1:])
