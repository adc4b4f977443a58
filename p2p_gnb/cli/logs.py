"""`p2p-gnb logs`."""

import time
from pathlib import Path

import click

from p2p_gnb.cli.options import PATH
from p2p_gnb.errors import InputError
from p2p_gnb.results.timeline import Timeline
from p2p_gnb.text import listed, normalise, quoted

_POLL_S = 0.2


@click.command("logs")
@click.argument("places", nargs=-1, required=True, type=PATH, metavar="DIR...")
@click.option("--peer", multiple=True, metavar="NAME", help="Show this peer alone.")
@click.option("--follow", is_flag=True, help="Keep printing as the logs grow, until Ctrl-C.")
def command(places: tuple[Path, ...], peer: tuple[str, ...], follow: bool) -> None:
    """Print several peers' logs as one timeline, in UTC."""
    for place in places:
        if not follow and not Timeline.logs_in(place):
            raise InputError(f"there is no node.log in {place}", "give the --out folder of a run")
    timeline, wanted = Timeline(places), {*map(normalise, peer)}
    entries = timeline.news(whole_lines=follow)
    present = sorted({entry.peer for entry in entries})
    for name in peer:
        if not follow and normalise(name) not in map(normalise, present):
            raise InputError(f"no log there is from {quoted(name)}", f"try {listed(present)}")
    while True:
        for entry in entries:
            if not wanted or normalise(entry.peer) in wanted:
                click.echo(entry)
        if not follow:
            return
        time.sleep(_POLL_S)
        entries = timeline.news(whole_lines=True)
