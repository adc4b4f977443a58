"""The commands of a standing federation: `serve`, and the five that talk to it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from p2p_gnb.cli import terminal
from p2p_gnb.cli.node import (
    load_key,
    node_options,
    node_without_tables,
    parse_codes,
    show_findings,
    show_points,
    unattended,
)
from p2p_gnb.cli.options import PATH, together
from p2p_gnb.config.loader import Config
from p2p_gnb.errors import InputError
from p2p_gnb.node.check import Finding
from p2p_gnb.node.plan import peers_only
from p2p_gnb.output.folder import PUBLIC_REPORT
from p2p_gnb.standing import review, study_file
from p2p_gnb.standing.client import Client
from p2p_gnb.standing.server import serve
from p2p_gnb.standing.settings import StandingNode
from p2p_gnb.standing.study import Study, when
from p2p_gnb.util.text import printable, quoted, trimmed

_client_options = together(
    click.option("--key", type=PATH, metavar="FILE", help="This peer's private key. Required."),
    click.option(
        "--config",
        type=PATH,
        default="peers.yaml",
        metavar="FILE",
        show_default=True,
        help="The file that lists the peers.",
    ),
    click.option(
        "--state",
        type=PATH,
        metavar="DIR",
        help="The state folder of this peer's `serve`, if that was given one.",
    ),
)


@contextmanager
def _client(key: Path | None, config: Path, state: Path | None) -> Iterator[Client]:
    identity = load_key(key)
    federation, _ = peers_only(Config.load(config))
    with closing(Client(federation, identity, state)) as client:
        yield client


@click.command("serve")
@node_options
@click.option(
    "--trust",
    multiple=True,
    metavar="NAME",
    help="Approve this peer's proposals unasked, if they read only columns that this site has "
    "approved before, weaken no protection, and raise no objection. Repeat it for more peers.",
)
def serve_command(trust: tuple[str, ...], **options: Any) -> None:
    """Stay up, and run each study that the sites approve.

    Every peer of a standing federation runs this: the sites with their tables, and any relay or
    analyst without. peers.yaml needs only `peers`. Each study's results go to a folder of its own
    in --out, named by its id. The node may be stopped at any time, and catches up when it is back.

    \b
    Example:
      p2p-gnb serve --key ana.key --data patients.csv --trust stat
    """
    with unattended(options):
        base, tables = node_without_tables(is_standing=True, **options)
        serve(StandingNode(base, tables, frozenset(map(trimmed, trust)), options["timeout"]))


@click.command("propose")
@click.argument("path", type=PATH, metavar="STUDY.yaml")
@_client_options
@click.option(
    "--out",
    type=PATH,
    default="results",
    metavar="DIR",
    show_default=True,
    help="The folder in which the results get a subfolder, named by the study's id.",
)
@click.option("--no-wait", is_flag=True, help="Print the id, and do not wait for the results.")
@click.option(
    "--again", is_flag=True, help="Propose afresh a study that has ended, as for newer tables."
)
def propose_command(path: Path, out: Path, no_wait: bool, again: bool, **options: Any) -> None:
    """Propose a study to the sites, and wait for its results.

    STUDY.yaml is a peers.yaml without its peers. The first line that is printed is the study's id.
    Stopping the command withdraws nothing, and running it again picks up the same proposal. This
    peer's own `serve` sends the proposal and receives the results, so it must be running.

    \b
    Example:
      p2p-gnb propose study.yaml --key stat.key
    """
    with _client(**options) as client:
        study = client.propose(study_file.from_file(path, client.federation), again)
        click.echo(study.name)
        if no_wait:
            client.warn_unless_serving("the proposal has not been sent yet")
            return
        folder = out / study.name
        error = client.await_results(study, folder)
    click.echo(f"Results: {folder}")
    click.echo(f"Report: {folder / PUBLIC_REPORT}")
    if error:
        raise error


@click.command("studies")
@_client_options
def studies_command(**options: Any) -> None:
    """List every proposal that this peer has heard of, and its state.

    \b
    Example:
      p2p-gnb studies --key ana.key
    """
    with _client(**options) as client:
        client.warn_unless_serving("this list may be out of date")
        studies = client.studies()
        for study in studies:
            click.echo(printable(f"{_heading(study)}: {client.state_of(study)}"))
    if not studies:
        terminal.say("no study has been proposed yet")


def _heading(study: Study) -> str:
    title = quoted(study.terms.title)
    return f"{study.name}  {when(study.proposed_ms)}  {title} by {study.proposer}"


@click.command("review")
@click.argument("study_id", metavar="ID")
@_client_options
@click.option("--text", is_flag=True, help="Print the study file itself, as it was proposed.")
@click.option(
    "--full",
    is_flag=True,
    help="Also show what is as in the last study, the history, and each column's range here.",
)
def review_command(study_id: str, text: bool, full: bool, **options: Any) -> None:
    """Show what a proposed study would do at this site.

    It lists what has changed since the last study that was approved here, the columns that the
    study reads, and what it releases. The node checks the study against the site's table and
    ledger. If the table does not fit, the other peers are told only that.

    \b
    Example:
      p2p-gnb review 3f9a1c2b7d10 --key ana.key
    """
    with _client(**options) as client:
        study = client.find(study_id)
        if text:
            for line in client.trail.proposal(study).text.decode(errors="replace").splitlines():
                click.echo(printable(line))
            return
        _review(client, study, full)


def _review(client: Client, study: Study, in_full: bool) -> None:
    is_ours = client.peer.is_site and client.trail.is_current(study)
    findings: list[Finding] = []
    summary = ""
    if is_ours and (in_full or not study.ending):
        findings, summary = client.findings(study)
        study = client.find(study.id.hex())
    click.echo(printable(f"{_heading(study)}: {client.state_of(study)}"))
    try:
        parts = review.describe(study, client, in_full)
    except InputError as error:
        parts = [review.ReviewPart("It is not a valid study here", [error.message])]
    for part in parts:
        show_points(*part)
    if in_full or study.ending:
        show_points("History", client.history(study))
    if in_full and summary:
        click.echo(f"\n{summary}")
    if (last := client.own_error(study)) and not any(f.text == last.text for f in findings):
        # While the study is open, what the node has just found is what counts.
        status = last.status if study.ending else 0
        findings.append(last._replace(text=f"in the last run, {last.text}", status=status))
    if findings:
        click.echo("\nAt this site:")
        show_findings(findings)
    if is_ours and not study.ending and client.peer.name not in study.approvers:
        answers = f"`approve {study.name}` or `decline {study.name} --reason TEXT`"
        click.echo(f"\nAnswer with {answers}.")


@click.command("approve")
@click.argument("study_id", metavar="ID")
@_client_options
@click.option(
    "--allow",
    multiple=True,
    metavar="CODE",
    help="Consent to an objection from this site's ledger. `review` gives the code.",
)
def approve_command(study_id: str, allow: tuple[str, ...], **options: Any) -> None:
    """Sign this site's approval of a study.

    The approval covers that one proposal, which runs when every site has approved it. It is refused
    if `review` would find a problem, or an objection for which no --allow is given.

    \b
    Example:
      p2p-gnb approve 3f9a1c2b7d10 --key ana.key
    """
    with _client(**options) as client:
        study = client.find(study_id)
        client.approve(study, parse_codes(allow))
        if study.members:
            click.echo(f"study {study.name} has run already, so it needs no approval")
            return
        click.echo(f"{client.peer.name} has approved {study.name}")
        client.warn_unless_serving("the table is unchecked and the approval has not been sent yet")


@click.command("decline")
@click.argument("study_id", metavar="ID")
@_client_options
@click.option(
    "--reason", required=True, metavar="TEXT", help="Why, in words that every peer may read."
)
def decline_command(study_id: str, reason: str, **options: Any) -> None:
    """Refuse a study for good, or withdraw your own proposal.

    One site's refusal ends the study for all, even if there is a quorum without it. It also takes
    back an earlier approval, and stops a run that has not finished.

    \b
    Example:
      p2p-gnb decline 3f9a1c2b7d10 --reason "postcode is outside our agreement" --key ana.key
    """
    with _client(**options) as client:
        study = client.find(study_id)
        client.decline(study, reason)
        verb = "withdrawn" if client.peer.name == study.proposer else "declined"
        click.echo(f"{client.peer.name} has {verb} {study.name}")
        client.warn_unless_serving("the others have not been told yet")
