"""Arguments and printing, nothing else. A command's module is imported only when it is run."""

import gc
import importlib
import io
import os
import signal
import sys
from contextlib import closing, suppress
from typing import NoReturn

import click

from p2p_gnb import events
from p2p_gnb.cli import terminal
from p2p_gnb.errors import P2PError

_COMMANDS = ("local", "keygen", "init", "check", "node", "predict", "export", "logs", "verify")
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # Nothing that is imported is garbage. Sparing the collector the search speeds up the start,
        # and keeps it from copying every page in a forked peer.
        gc.disable()
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        gc.freeze()
        gc.set_threshold(20_000)  # a kind of analysis, and the YAML parser, are imported later
        gc.enable()
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="p2p-gnb")
def commands() -> None:
    """Federated learning on tables, with no server.

    To see it work: p2p-gnb local --dataset iris
    """


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. Every error is printed here."""
    try:
        with closing(terminal.Screen()) as screen, events.listening(screen):
            commands.main(arguments, "p2p-gnb", standalone_mode=False)
    except P2PError as error:
        terminal.show_error(error)
        return error.status
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        terminal.say("interrupted")
        return _INTERRUPTED
    return 0


def main() -> NoReturn:
    if os.name != "posix":
        sys.exit("p2p-gnb needs Linux or macOS; on Windows, run it inside WSL")
    # Batches run on our own threads. A BLAS pool would compete with them, and is slow to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # reuses the pages NumPy frees
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale lacks is no crash
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(sys.argv[1:])
    # Every file is closed and every thread joined. Taking the modules apart would only cost time.
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
