"""The group of all commands, and the one place that prints their errors.

A command's module is imported only when that command runs, which keeps the start quick.
"""

import gc
import importlib
import sys
from contextlib import closing

import click

from p2p_gnb.cli import terminal
from p2p_gnb.errors import P2PError, as_p2p_error
from p2p_gnb.util import events
from p2p_gnb.util.version import VERSION

# Maps each command to the module of this package that defines it, as the function `NAME_command`.
_COMMANDS = {
    "local": "local",
    "keygen": "prepare",
    "init": "prepare",
    "check": "node",
    "node": "node",
    "serve": "standing",
    "propose": "standing",
    "studies": "standing",
    "review": "standing",
    "approve": "standing",
    "decline": "standing",
    "predict": "model",
    "export": "model",
    "logs": "results",
    "verify": "results",
}


class _LazyGroup(click.Group):
    """A Click group that imports each command when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # Imports make no garbage, so the collector is paused, and then told to skip their objects.
        # That speeds up the start, and keeps a forked peer from copying every page of memory.
        gc.disable()
        module = importlib.import_module(f"{__package__}.{_COMMANDS[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        gc.freeze()
        gc.set_threshold(20_000)  # collect rarely: the analyses and YAML are still to be imported
        gc.enable()
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except EOFError as error:  # Click would take it for Ctrl-C, though nothing here prompts
            raise as_p2p_error(error) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def commands() -> None:
    """Federated learning on tables, with no server.

    Each site runs one peer beside its own table. The peers add up masked statistics round a ring
    of encrypted links, and all end with the same model. No row leaves its site.

    \b
    To see it work on this machine:
      p2p-gnb local --dataset iris

    \b
    To run it on separate machines:
      1. Each site makes a key with `keygen`.
      2. One site drafts peers.yaml with `init`, adds the keys, and shares it.
      3. Each site runs `check`, and then `node`.

    \b
    To revise a study many times:
      1. Every peer runs `serve`, and leaves it running.
      2. Any of them can then `propose` a study, which each site can `review` and `approve`.

    `p2p-gnb COMMAND --help` describes a command. The exit status is 0 for success, 2 for a problem
    with this site's input, 3 if the federation did not finish, 4 if a run was refused to protect
    privacy, 130 if interrupted, and 1 for any other failure.
    """


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. Every error is printed here."""
    try:
        with closing(terminal.Screen()) as screen, events.listening(screen):
            commands.main(arguments, "p2p-gnb", standalone_mode=False)
        sys.stdout.flush()
    except (P2PError, MemoryError) as raised:
        error = as_p2p_error(raised)
        terminal.show_error(error)
        return error.status
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        raise KeyboardInterrupt from None
    return 0
