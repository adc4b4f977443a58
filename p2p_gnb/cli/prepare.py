"""The commands that prepare a federation: `init` drafts peers.yaml, and `keygen` makes a key."""

from pathlib import Path
from typing import Any

import click

from p2p_gnb.analyses.kinds import DEFAULT, KINDS
from p2p_gnb.analyses.outcomes.classes import UnclearEvent
from p2p_gnb.cli import terminal
from p2p_gnb.cli.options import (
    Parsed,
    analysis_option,
    id_option,
    ignore_option,
    read_options,
    survival_options,
)
from p2p_gnb.config.keys import Identity
from p2p_gnb.config.loader import MAX_BYTES, Config
from p2p_gnb.config.peers import Address, Peer, parse_name
from p2p_gnb.config.template import draft_yaml, peer_entry
from p2p_gnb.errors import InputError
from p2p_gnb.node import drafting, entries
from p2p_gnb.tables import sources
from p2p_gnb.tables.drafting.draft import Draft
from p2p_gnb.tables.drafting.verdict import DraftPurpose
from p2p_gnb.tables.grid import ReadOptions


@click.command("init")
@click.argument("table")
@click.option(
    "--label",
    metavar="COLUMN",
    help="The column to predict. Only --analysis describe and validate need none.",
)
@analysis_option(KINDS)
@ignore_option
@id_option
@survival_options
@read_options
def init_command(
    table: str,
    label: str | None,
    kinds: tuple[str, ...],
    ignore: tuple[str, ...],
    person: str | None,
    event: str | None,
    time: str | None,
    **reading: Any,
) -> None:
    """Print a draft of peers.yaml, made from a table.

    peers.yaml is the file that all sites share. It lists the peers, the analysis and the schema:
    the columns to use, and the values that they may hold. The draft leaves out columns that look
    like identifiers, dates or personal details, or that have a very rare category, and says why.

    The other sites will see the names and values in the draft, so read it before you share it. Then
    add each site's entry from `keygen` at its end.

    \b
    Example:
      p2p-gnb init patients.csv --label disease > peers.yaml
    """
    config = Config().with_kinds(kinds or (DEFAULT,))
    sites = [sources.find(table, ReadOptions(**reading))]
    choices = drafting.Choices(label, ignore, person, event, time)
    if schema := entries.stated_schema(config):  # a model to validate brings its own schema
        drafting.check_against(schema, choices)
        draft = Draft(schema)
        config = drafting.with_time(config, time)
    else:
        draft, config = drafting.drafted(
            config, sites, choices, DraftPurpose.SHARING, thorough=True
        )
    config = entries.with_keys(config, {"fixed": "site"}, "--analysis")
    tests = entries.predicts(config) and not entries.infers(config)
    notes, remarks = draft.comments()
    text = draft_yaml(draft.schema, config, tests, notes, remarks).encode()
    if len(text) > 0.9 * MAX_BYTES:  # the peers and other sites' categories need room too
        problem = f"the draft of {table} would be too large for peers.yaml"
        raise InputError(
            problem, "leave out the columns that have the most categories, with --ignore"
        )
    for note in draft.screen_notes():
        terminal.say(note.shown, "warning" if note.warning else "")
    try:
        drafting.read_plan(config, draft.schema, DraftPurpose.SHARING)
    except UnclearEvent:
        raise
    except InputError as error:
        terminal.say(f"the draft is not ready to run ({error.message})", "warning")
        terminal.say(error.hint, "hint")
    terminal.say("the other sites will see the names and values in this draft", "warning")
    click.echo(text, nl=False)


def _as_typed(name: str) -> str:
    """Check a peer's name, but keep its accents in the Unicode form that was typed.

    The key's file gets this name, and must be found when the user types the name again.
    """
    parse_name(name)
    return name.strip()


@click.command("keygen")
@click.argument("name", type=Parsed("NAME", _as_typed))
@click.option(
    "--address",
    type=Parsed("HOST:PORT", Address.parse_dialled),
    help="The address at which the other peers can reach this site. Leave it out if the site "
    "accepts no connections, and only dials out.",
)
@click.option(
    "--analyst",
    is_flag=True,
    help="Make the entry of an analyst, which has no data but can propose studies.",
)
def keygen_command(name: str, address: Address | None, analyst: bool) -> None:
    """Make this site's key, and print its entry for peers.yaml.

    NAME is the site's name in the federation. The private key is written to NAME.key, which must
    stay on this machine, and the public key to NAME.pub. An existing key is never overwritten.

    \b
    Example:
      p2p-gnb keygen ana --address ana.example.org:5555
    """
    identity = Identity.generate()
    identity.save(Path(f"{name}.key"))
    terminal.say(f"wrote {name}.key, which stays on this machine, and {name}.pub")
    terminal.say("send this entry to whoever keeps peers.yaml, for the list under `peers:`")
    click.echo(peer_entry(Peer(parse_name(name), identity.public_key, address, analyst=analyst)))
