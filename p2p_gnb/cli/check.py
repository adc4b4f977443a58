"""`p2p-gnb check`."""

from collections.abc import Iterable
from typing import Any

import click

from p2p_gnb.cli.node import make_node, node_options
from p2p_gnb.errors import error_for
from p2p_gnb.report import text
from p2p_gnb.sections import Medium, Section
from p2p_gnb.site import check, contribution
from p2p_gnb.site.check import Finding
from p2p_gnb.text import counted, printable

_NETWORK_S = 10.0


@click.command("check")
@node_options
@click.option("--network", is_flag=True, help="Also try each peer, for 10s or --timeout.")
def command(network: bool, **options: Any) -> None:
    """Say whether this site is ready for a run.

    It takes the options of `node`. It sends no statistics, and disturbs no run.
    """
    node = make_node(**options)
    problems = _show(check.of_files(node))
    if node.study.is_custom and not node.peer.relay:
        _show(check.of_custom_sums(node))
    elif node.data or not (network or node.peer.relay):
        if table := node.own_table():
            own, (tables, suspicions) = contribution.read(node, table)
            _show([Finding("the table fits the schema")])
            click.echo(f"\n{text.of_sections([Section('', '', '', tables, Medium.TERMINAL)])}\n")
            _show(suspicions)
            problems += _show(check.of_cells(node, own)) + _show(check.of_ledger(node, own))
    elif not node.peer.relay:
        _show([Finding("the table is unchecked", "give it with --data")])
    if network:
        problems += _show(check.of_network(node, options["timeout"] or _NETWORK_S))
    click.echo("\nWhat a run releases:")
    for line in node.study.disclosure([peer.name for peer in node.federation.sites]):
        click.echo(click.wrap_text(printable(line), 96, "  - ", "    "))
    if problems:
        error = error_for(min(problem.status for problem in problems))
        raise error(f"not ready: {counted(len(problems), 'problem')}", problems[0].hint)


def _show(findings: Iterable[Finding]) -> list[Finding]:
    """Print findings as they come, and return those that are problems."""
    problems = []
    for found in findings:
        word, colour = (
            ("PROBLEM", "red")
            if found.status
            else ("note", "yellow")
            if found.hint
            else ("ok", "green")
        )
        click.echo(f"{click.style(f'{word:<8}', colour)}{printable(found.text)}")
        if found.hint:
            click.echo(f"{'':<8}{printable(found.hint)}")
        problems += [found] if found.status else []
    return problems
