"""`serve`: a node that stays up, and runs each study that its site has approved."""

import contextvars
import gc
from contextlib import ExitStack, closing
from typing import NoReturn

from p2p_gnb.config.element import suggest
from p2p_gnb.errors import InputError
from p2p_gnb.node import session
from p2p_gnb.output.folder import Folder
from p2p_gnb.standing import runner
from p2p_gnb.standing.duties import Duties
from p2p_gnb.standing.network import Network
from p2p_gnb.standing.runner import StudyRun
from p2p_gnb.standing.settings import StandingNode
from p2p_gnb.standing.statements import NO_STUDY
from p2p_gnb.standing.trail import NODE, PRESENT, SERVE_LOCK, Trail
from p2p_gnb.util import events, files
from p2p_gnb.util.events import Level, Topic
from p2p_gnb.util.text import quoted

# The steps of a run that only its own log has, so that the screen shows the course of the studies.
_ROUTINE = (
    Topic.START,
    Topic.DETECTED,
    Topic.READ,
    Topic.ROUND,
    Topic.MODEL,
    Topic.METRICS,
    Topic.SIGNED,
)
_TIDY_AFTER_S = 0.1  # so that sending the results does not compete with it


def serve(settings: StandingNode) -> NoReturn:
    """Run a standing node until it is interrupted, or meets an error that is not one study's."""
    base = settings.base
    peer, state = base.peer, base.state_folder
    _check_options(settings)
    with events.muting(*_ROUTINE, level=Level.WARNING):
        screen_only = contextvars.copy_context()  # for the runs, each of which has a log of its own
    with ExitStack() as stack:
        stack.enter_context(session.locked(state))
        folder = Folder(base.out, base.inputs)
        stack.enter_context(folder.held())
        stack.enter_context(session.logging_to(folder, peer.name, is_resuming=True))
        session.announce_start(peer, base.federation, base.proxy)
        if peer.is_site:
            session.started_ledger(state)
        trail = stack.enter_context(closing(Trail.in_folder(state, base.federation, base.identity)))

        started_with = {"peers": trail.peers_digest.hex(), "timeout_s": settings.timeout_s}
        trail.set_note(NODE, NO_STUDY, started_with)
        trail.set_note(PRESENT, NO_STUDY, None)

        duties = Duties(settings, trail)
        signed = runner.signed_studies(settings, trail)
        network = Network(
            settings, trail, base.listen(), signed, duties.on_news, duties.on_doorbell
        )
        busy = InputError(f"cannot lock {state / SERVE_LOCK}", "stop whatever is holding it")
        # It waits, since a command takes this lock for a moment to learn whether the node is up.
        stack.enter_context(files.locked(state / SERVE_LOCK, busy, waits=True))
        network.start()
        stack.callback(network.stop)
        duties.start(network)
        while True:
            study, links, awaits_all = network.open_next_run()
            screen_only.run(StudyRun(settings, trail, network, study).run, links, awaits_all)
            duties.after_run(study)
            network.wait_for_a_study(_TIDY_AFTER_S)
            gc.collect()  # or cycles would keep a run's rows in memory while the node idles


def _check_options(settings: StandingNode) -> None:
    peer, tables = settings.base.peer, settings.tables
    session.check_tables(peer, tables.data, tables.test)
    tables.check_exist()
    if settings.trusted and not peer.is_site:
        raise InputError(f"{peer.name} has no data, and so approves nothing", "leave out --trust")
    proposers = [other.name for other in settings.base.federation.peers if not other.relay]
    for name in sorted(settings.trusted.difference(proposers)):
        problem = f"--trust names {quoted(name)}, which is not a site or an analyst in peers.yaml"
        raise InputError(problem, suggest(name, proposers))
