"""`p2p-gnb init`."""

from typing import Any

import click

from p2p_gnb.analyses.kinds import DEFAULT, KINDS
from p2p_gnb.analyses.outcomes.event import UnclearEvent
from p2p_gnb.cli import terminal
from p2p_gnb.cli.options import (
    analysis_option,
    id_option,
    ignore_option,
    read_options,
    survival_options,
)
from p2p_gnb.errors import InputError
from p2p_gnb.federation.config import Config
from p2p_gnb.federation.document import MAX_BYTES
from p2p_gnb.federation.template import commented
from p2p_gnb.site import drafting, entries
from p2p_gnb.tables import sources
from p2p_gnb.tables.drafting.draft import Draft
from p2p_gnb.tables.drafting.verdict import Use
from p2p_gnb.tables.grid import ReadOptions


@click.command("init")
@click.argument("table")
@click.option("--label", metavar="COLUMN", help="The column to predict, if an analysis needs one.")
@analysis_option(KINDS)
@ignore_option
@id_option
@survival_options
@read_options
def command(
    table: str,
    label: str | None,
    kinds: tuple[str, ...],
    ignore: tuple[str, ...],
    person: str | None,
    event: str | None,
    time: str | None,
    **reading: Any,
) -> None:
    """Print a draft of peers.yaml, made from a table."""
    config = Config().with_kinds(kinds or (DEFAULT,))
    sites = [sources.find(table, ReadOptions(**reading))]
    choices = drafting.Choices(label, ignore, person, event, time)
    if schema := entries.stated_schema(config):  # that of a model to validate
        drafting.check_against(schema, choices)
        found, config = Draft(schema), drafting.with_time(config, time)
    else:
        found, config = drafting.drafted(config, sites, choices, Use.SHARING, thorough=True)
    tests = entries.predicts(config) and not entries.infers(config)
    text = commented(found.schema, config, tests, *found.comments()).encode()
    if len(text) > 0.9 * MAX_BYTES:  # the peers and other sites' categories need room too
        problem = f"the draft of {table} would be too large for peers.yaml"
        raise InputError(problem, "leave out the columns that have most categories, with --ignore")
    for note in found.told():
        terminal.say(note.shown, "warning" if note.warning else "")
    try:
        drafting.read_study(config, found.schema, Use.SHARING)
    except UnclearEvent:
        raise
    except InputError as error:
        terminal.say(f"the draft is not ready to run ({error.message})", "warning")
        terminal.say(error.hint, "hint")
    terminal.say("the other sites will see the names and values in this draft", "warning")
    click.echo(text, nl=False)
