"""`p2p-gnb init`."""

from typing import Any

import click

from p2p_gnb.analyses.kinds import DEFAULT, KINDS
from p2p_gnb.cli import terminal
from p2p_gnb.cli.options import analysis_option, read_options
from p2p_gnb.federation.template import commented
from p2p_gnb.tables import sources
from p2p_gnb.tables.drafting.draft import draft
from p2p_gnb.tables.grid import ReadOptions


@click.command("init")
@click.argument("table")
@click.option("--label", required=True, metavar="COLUMN", help="The column to predict.")
@analysis_option(KINDS)
@read_options
def command(table: str, label: str, kinds: tuple[str, ...], **reading: Any) -> None:
    """Print a draft of peers.yaml, made from a table."""
    found = draft(sources.find(table, ReadOptions(**reading)), label)
    for note in found.notes():
        terminal.say(note)
    if len(found.schema.classes) < 2:
        terminal.say("this table has one class only: add the others to `classes`", "warning")
    terminal.say("the other sites will see the names and values in this draft", "warning")
    text = commented(found.schema, kinds or [DEFAULT], found.notes(), dict(found.remarks))
    click.echo(text.encode(), nl=False)
