"""`p2p-gnb verify`."""

from contextlib import suppress
from pathlib import Path

import click

from p2p_gnb.cli.options import PATH
from p2p_gnb.errors import InputError
from p2p_gnb.federation.config import Config
from p2p_gnb.federation.peers import Federation
from p2p_gnb.results import settings_file
from p2p_gnb.results.receipt import verify
from p2p_gnb.site.study import agreed, agreed_under_first_defaults
from p2p_gnb.text import listed, printable


@click.command("verify")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--config", type=PATH, metavar="FILE", help="The peers.yaml that lists the signers.")
def command(folder: Path, config: Path | None) -> None:
    """Check a result folder against its receipt, offline."""
    receipt = verify(folder, _federation(Config.load(config), folder) if config else None)
    signers = printable(listed([*receipt.members]))
    signed = printable(listed(receipt.results, len(receipt.results)))
    click.echo(f"verified: {signed} of run {receipt.run.hex()[:8]}, signed by {signers}")
    if not config:
        click.echo("The signers' identities are unchecked: give --config peers.yaml to check them.")
    elif settings_file.NAME in receipt.digests:
        click.echo(f"The signers' keys are those in {config}, and so are the settings.")
    else:
        click.echo(f"The signers' keys are those in {config}. This receipt signs no settings.")


def _federation(config: Config, folder: Path) -> Federation:
    is_early = False
    with suppress(InputError):  # `verify` reports a damaged file, with its own status
        is_early = settings_file.has_first_defaults(folder)
    return agreed_under_first_defaults(config) if is_early else agreed(config)[0]
