"""`p2p-gnb verify`."""

from pathlib import Path

import click

from p2p_gnb.cli.options import PATH
from p2p_gnb.federation.config import Config
from p2p_gnb.results import settings_file
from p2p_gnb.results.receipt import verify
from p2p_gnb.site.study import agreed
from p2p_gnb.text import listed, printable


@click.command("verify")
@click.argument("folder", type=PATH, metavar="DIR")
@click.option("--config", type=PATH, metavar="FILE", help="The peers.yaml that lists the signers.")
def command(folder: Path, config: Path | None) -> None:
    """Check a result folder against its receipt, offline."""
    receipt = verify(folder, agreed(Config.load(config))[0] if config else None)
    signers = printable(listed([*receipt.members]))
    signed = printable(listed(receipt.results, len(receipt.results)))
    click.echo(f"verified: {signed} of run {receipt.run.hex()[:8]}, signed by {signers}")
    if not config:
        click.echo("The signers' identities are unchecked: give --config peers.yaml to check them.")
    elif settings_file.NAME in receipt.digests:
        click.echo(f"The signers' keys are those in {config}, and so are the settings.")
    else:
        click.echo(f"The signers' keys are those in {config}. This receipt signs no settings.")
