"""Commands in processes that are forked with the package already imported.

Importing takes most of a short command's time. The docs' commands, and any that are given options
for `subprocess`, still start from nothing.
"""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile

COMMAND = (sys.executable, "-m", "p2p_gnb")
TOY = (sys.executable, "-c", "from support import example_analyses; example_analyses.cli.main()")

CAN_FORK = os.name == "posix"
_CONTEXT = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
PRELOADED = [
    *("p2p_gnb.cli.standing", "p2p_gnb.cli.local", "ruamel.yaml"),
    *("p2p_gnb.analyses.naive_bayes", "p2p_gnb.analyses.logistic"),
    *("p2p_gnb.analyses.regression",),
    "p2p_gnb.api.custom",
]
if CAN_FORK:
    _CONTEXT.set_forkserver_preload(PRELOADED)
else:  # a fork would have found the tests' helpers
    paths = os.path.dirname(os.path.dirname(__file__)), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def start(arguments, command=COMMAND, **options):
    """`command` may also be Python with `-c` and a script, or any other program."""
    arguments = [*map(str, [*command, *arguments])]
    ours = command == COMMAND or re.search(r"cli\.main|gnb\.join", arguments[2])
    if ours and CAN_FORK and not options:
        return _Forked(arguments)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(arguments, **pipes | options)


class _Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments):
        self.stdout, self.stderr = (tempfile.NamedTemporaryFile("r") for _ in range(2))  # noqa: SIM115
        given = arguments, {**os.environ}, self.stdout.name, self.stderr.name
        self._process = _CONTEXT.Process(target=_main, args=given)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        self.terminate = self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        assert self.returncode is not None, "it never ended"
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.stdout.read(), self.stderr.read()


def _main(arguments, environment, *outputs):
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    _, option, script, *sys.argv[1:] = arguments
    exec(script if option == "-c" else "from p2p_gnb import cli; cli.main()", {})
