"""The `node` command, which runs one site's peer, and `check`, which takes the same options."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from p2p_gnb.cli import process, terminal
from p2p_gnb.cli.options import ADDRESS, DURATION, PATH, read_options, together
from p2p_gnb.config.keys import KEYGEN_HINT, Identity
from p2p_gnb.config.loader import Config
from p2p_gnb.config.peers import Address
from p2p_gnb.config.settings import MIN_COUNT
from p2p_gnb.errors import InputError, P2PError, error_for
from p2p_gnb.node import check, run, session
from p2p_gnb.node.check import Finding
from p2p_gnb.node.consent import Consent
from p2p_gnb.node.entries import CUSTOM_HINT
from p2p_gnb.node.locations import TableLocations
from p2p_gnb.node.plan import agreed, peers_only
from p2p_gnb.node.session import Node
from p2p_gnb.output import chapters
from p2p_gnb.output.folder import PUBLIC_REPORT, REPORT
from p2p_gnb.ring.transport.proxy import choose_proxy
from p2p_gnb.tables.grid import ReadOptions
from p2p_gnb.util import system
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import counted, listed, printable

_NETWORK_S = 10.0  # how long `check --network` tries the other peers, by default

node_options = together(
    click.option(
        "--key",
        type=PATH,
        metavar="FILE",
        help="This site's private key, the NAME.key that `keygen` wrote. Required.",
    ),
    click.option(
        "--data",
        metavar="TABLE",
        help="This site's table: a file, a folder, a pattern such as 'exports/*.csv', or a "
        "database URL. A relay has none.",
    ),
    click.option(
        "--test",
        metavar="TABLE",
        help="A table of test rows. By default the test rows come from --data, as peers.yaml says.",
    ),
    click.option(
        "--config",
        type=PATH,
        default="peers.yaml",
        metavar="FILE",
        show_default=True,
        help="The file that all sites share, with the peers, the schema and the analysis.",
    ),
    click.option(
        "--out",
        type=PATH,
        default="results",
        metavar="DIR",
        show_default=True,
        help="The folder for the results, the report and the log, node.log.",
    ),
    click.option(
        "--state",
        type=PATH,
        metavar="DIR",
        help="The private folder for the journal, which lets a stopped run resume, and the "
        "ledger of earlier runs. By default, one for each key under ~/.local/state/p2p-gnb.",
    ),
    click.option(
        "--bind",
        type=ADDRESS,
        help="The address to listen on, if it differs from this site's port in peers.yaml.",
    ),
    click.option(
        "--proxy",
        metavar="URL",
        help="Connect to the other peers through this proxy, http://HOST:PORT or "
        "socks5://HOST:PORT. By default, the variable P2P_GNB_PROXY.",
    ),
    click.option(
        "--timeout",
        type=DURATION,
        help="How long to wait for the other sites to arrive, such as 30m or 2h. By default, "
        "as in peers.yaml.",
    ),
    click.option(
        "--allow",
        multiple=True,
        metavar="CODE",
        help="A node refuses a run that could expose people when it is compared with an earlier "
        "run, and prints a code. Give that code to go ahead anyway.",
    ),
    click.option(
        "--allow-difference", is_flag=True, help="Like --allow, but go ahead whatever the code."
    ),
    click.option(
        "--min-count",
        type=click.IntRange(1),
        default=MIN_COUNT,
        show_default=True,
        metavar="K",
        help="The lowest min_count that this site accepts in peers.yaml. min_count is the fewest "
        "people that a total may describe.",
    ),
    click.option(
        "--query",
        metavar="SQL",
        help="The SELECT that gives the rows, if --data is a database URL.",
    ),
    click.option(
        "--dask",
        metavar="ADDRESS",
        help="Read the table's files on the Dask cluster whose scheduler has this address.",
    ),
    read_options,
)


def load_key(key: Path | None) -> Identity:
    if key is None:
        raise InputError("give this site's private key with --key NAME.key", KEYGEN_HINT)
    return Identity.load(key)


def parse_codes(allow: Iterable[str]) -> tuple[str, ...]:
    return tuple(code.strip("[] ").lower() for code in allow)


def node_without_tables(
    key: Path | None,
    data: str | None,
    test: str | None,
    config: Path,
    out: Path,
    state: Path | None,
    bind: Address | None,
    proxy: str | None,
    timeout: float | None,
    allow: tuple[str, ...],
    allow_difference: bool,
    min_count: int,
    dask: str | None,
    is_standing: bool = False,
    **reading: Any,
) -> tuple[Node, TableLocations]:
    """Return a node as its options describe it, and where its tables are.

    The node has an empty plan if it `is_standing`, or if the file has no study.
    """
    identity = load_key(key)
    assert key
    settings = Config.load(config)
    if is_standing or not any(map(settings.has, ("schema", "model", "study"))):
        federation, plan = peers_only(settings)
    else:
        federation, plan = agreed(settings)
    node = Node(
        federation._replace(timeout_s=timeout or federation.timeout_s),
        plan,
        identity,
        None,
        None,
        out,
        state,
        bind,
        Consent(parse_codes(allow), allow_difference),
        choose_proxy(proxy),
        inputs=[key, config],
        floor=min_count,
    )
    return node, TableLocations(data, test, ReadOptions(**reading), dask, is_standing)


def make_node(**options: Any) -> Node:
    """Build a node from the options that `node` and `check` share. No row is read yet."""
    node, tables = node_without_tables(**options)
    if not node.federation.settings:
        tables.check_exist()
        return node
    if node.plan.is_custom and (tables.data or tables.test):
        problem = f"{options['config']} has a custom model, which takes no --data or --test"
        raise InputError(problem, CUSTOM_HINT)
    return node.with_tables(tables)


@click.command("node")
@node_options
def node_command(**options: Any) -> None:
    """Run this site's peer in a real federation.

    The node checks its table, waits for the other sites in peers.yaml, and ends with the same model
    and metrics as they do. The sites may start in any order. If the node is stopped, the same
    command resumes the run.

    \b
    Example:
      p2p-gnb node --key ana.key --data patients.csv
    """
    with unattended(options):
        results = run.run(make_node(**options))
    if results is None:  # a relay has none
        return
    click.echo(f"{results.printed()}\n")
    for line in chapters.site_as_text(results.chapters):
        click.echo(line)
    click.echo(f"Members: {listed(list(results.receipt.members), 20)}")
    click.echo(f"Report: {options['out'] / REPORT}")
    if results.is_fit_to_publish:
        title = "Report to publish, without this site's own figures"
    else:
        title = "Report without this site's own figures, but with small counts"
    click.echo(f"{title}: {options['out'] / PUBLIC_REPORT}")
    if error := results.error():
        raise error


@contextmanager
def unattended(options: dict[str, Any]) -> Iterator[None]:
    """Run a node so that a closed or stalled terminal cannot stop it: other sites wait on it."""
    system.outlive_terminal()
    process.ignore_output_errors()
    with terminal.showing_in_background() as topics:
        try:
            yield
        except P2PError as error:
            if Topic.START not in topics and not sys.stderr.isatty():
                session.log_a_failed_start(error, options["key"], options["out"])
            raise


@click.command("check")
@node_options
@click.option(
    "--network",
    is_flag=True,
    help="Also try to reach each other peer, for 10 seconds or for --timeout.",
)
def check_command(network: bool, **options: Any) -> None:
    """Say whether this site is ready for a run.

    Give the options that you will give to `node`. The command checks the key, peers.yaml and the
    table, summarises the table, and lists what a run would reveal to the other sites. It sends no
    statistics, and does not disturb a run that is under way.

    \b
    Example:
      p2p-gnb check --key ana.key --data patients.csv --network
    """
    node = make_node(**options)
    problems = show_findings(check.of_files(node))
    if not node.federation.settings:
        hint = "that suits a relay, or `serve`, where `review ID --full` checks the table"
        show_findings([Finding("no table was checked, since peers.yaml has no study", hint)])
    elif node.plan.is_custom and not node.peer.relay:
        show_findings(check.of_custom_sums(node))
    elif node.data or (node.peer.is_site and not network):
        if table := node.own_table():
            own, summary = check.read_with_summary(node, table)
            show_findings([Finding("the table fits the schema")])
            click.echo(f"\n{summary.as_text()}\n")
            show_findings(summary.suspicions)
            problems += show_findings(check.of_cells(node, own))
            problems += show_findings(check.of_ledger(node, own))
    elif node.peer.is_site:
        show_findings([Finding("no table was checked", "give this site's table with --data")])
    if network:
        problems += show_findings(check.of_network(node, options["timeout"] or _NETWORK_S))
    if node.federation.settings:
        members = [peer.name for peer in node.federation.sites]
        show_points("What a run releases", node.plan.disclosure(members))
    if problems:
        error = error_for(min(problem.status for problem in problems))
        raise error(
            f"not ready to run: the check found {counted(len(problems), 'problem')}",
            problems[0].hint,
        )


def show_points(title: str, points: Iterable[str]) -> None:
    click.echo(f"\n{title}:")
    for point in points:
        click.echo(click.wrap_text(printable(point), 96, "  - ", "    "))


def show_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Print findings as they come, and return those that are problems."""
    problems = []
    for finding in findings:
        if finding.status:
            problems.append(finding)
            word, colour = "PROBLEM", "red"
        elif finding.hint:
            word, colour = "note", "yellow"
        else:
            word, colour = "ok", "green"
        click.echo(click.style(f"{word:<8}", colour) + printable(finding.text))
        if finding.hint:
            click.echo(" " * 8 + printable(finding.hint))
    return problems
