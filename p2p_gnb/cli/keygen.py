"""`p2p-gnb keygen`."""

from pathlib import Path

import click

from p2p_gnb.cli import terminal
from p2p_gnb.cli.options import Parsed
from p2p_gnb.federation.keys import Identity
from p2p_gnb.federation.peers import Address, Peer, parse_name
from p2p_gnb.federation.yaml_text import peer_entry


def _as_typed(name: str) -> str:
    """The key's file keeps the accents in the form that this keyboard gives them."""
    parse_name(name)
    return name.strip()


@click.command("keygen")
@click.argument("name", type=Parsed("NAME", _as_typed))
@click.option(
    "--address",
    type=Parsed("HOST:PORT", Address.parse_dialled),
    help="Where others reach this site; none to dial out only.",
)
def command(name: str, address: Address | None) -> None:
    """Make this site's key, and print its entry for peers.yaml."""
    identity = Identity.generate()
    identity.save(Path(f"{name}.key"))
    terminal.say(f"wrote {name}.key, which stays on this machine, and {name}.pub")
    terminal.say("send this entry to whoever keeps peers.yaml, for the list under `peers:`")
    click.echo(peer_entry(Peer(parse_name(name), identity.public_key, address)))
