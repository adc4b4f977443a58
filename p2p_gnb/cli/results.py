"""The commands that read the folder of a run: `logs` and `verify`."""

import time
from contextlib import suppress
from pathlib import Path

import click

from p2p_gnb.cli.options import PATH
from p2p_gnb.config.loader import Config
from p2p_gnb.config.peers import Federation
from p2p_gnb.errors import InputError
from p2p_gnb.node.plan import agreed, agreed_under_first_defaults, peers_only
from p2p_gnb.output.log import Timeline
from p2p_gnb.output.receipt import SETTINGS, has_first_defaults, verify
from p2p_gnb.standing.results import APPROVALS
from p2p_gnb.standing.results import verify as verify_approved
from p2p_gnb.util.text import listed, normalise, printable, quoted

_POLL_S = 0.2


@click.command("logs")
@click.argument("places", nargs=-1, required=True, type=PATH, metavar="DIR...")
@click.option(
    "--peer",
    multiple=True,
    metavar="NAME",
    help="Show only this peer's lines. Repeat it for more peers.",
)
@click.option("--follow", is_flag=True, help="Keep printing as the logs grow, until Ctrl-C.")
def logs_command(places: tuple[Path, ...], peer: tuple[str, ...], follow: bool) -> None:
    """Print several peers' logs as one timeline.

    Each DIR is the --out folder of `node`, which holds one node.log, or of `local`, which holds one
    for each peer. Times are in UTC.

    \b
    Example:
      p2p-gnb logs results --peer peer-2
    """
    for folder in places:
        if not follow and not Timeline.logs_in(folder):
            raise InputError(f"there is no node.log in {folder}", "give the --out folder of a run")
    timeline = Timeline(places)
    wanted = {normalise(name) for name in peer}
    entries = timeline.news(whole_lines=follow)
    present = sorted({entry.peer for entry in entries})
    for name in peer:
        if not follow and normalise(name) not in map(normalise, present):
            problem = f"no log was found for the peer {quoted(name)}"
            raise InputError(problem, f"the logs are from {listed(present)}")
    while True:
        for entry in entries:
            if not wanted or normalise(entry.peer) in wanted:
                click.echo(entry)
        if not follow:
            return
        time.sleep(_POLL_S)
        entries = timeline.news(whole_lines=True)


@click.command("verify")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    help="The run's peers.yaml. With it, the signers' keys and the run's settings are checked too.",
)
def verify_command(folder: Path, config: Path | None) -> None:
    """Check that a run's results are those that its members signed.

    DIR is one peer's results folder. Its receipt.json holds every member's signature on the digests
    of the result files. The check needs no network.

    \b
    Example:
      p2p-gnb verify results --config peers.yaml
    """
    study = None
    if config and (folder / APPROVALS).exists():
        receipt, study = verify_approved(folder, peers_only(Config.load(config))[0])
    else:
        receipt = verify(folder, _federation(Config.load(config), folder) if config else None)
    signers = printable(listed(list(receipt.members)))
    signed = printable(listed(receipt.results, len(receipt.results)))
    click.echo(f"verified: {signed} of run {receipt.run.hex()[:8]}, signed by {signers}")
    if not config:
        click.echo("The signers' identities are unchecked: give --config peers.yaml to check them.")
    elif study:
        click.echo(
            f"The signers' keys are those in {config}. Each had approved the study {study.name}, "
            "and the settings are that study's."
        )
    elif SETTINGS in receipt.digests:
        click.echo(f"The signers' keys are those in {config}, and so are the settings.")
    else:
        click.echo(
            f"The signers' keys are those in {config}. The settings are unchecked, "
            "since this receipt signs no settings."
        )


def _federation(config: Config, folder: Path) -> Federation:
    """Return the federation in `config`, with the defaults of the release that wrote `folder`."""
    is_early = False
    with suppress(InputError):  # `verify` reports a damaged file, with its own status
        is_early = has_first_defaults(folder)
    return agreed_under_first_defaults(config) if is_early else agreed(config)[0]
