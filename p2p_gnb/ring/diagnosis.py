"""Telling a person what the links and the wait look like from here."""

from p2p_gnb import events
from p2p_gnb.errors import P2PError
from p2p_gnb.events import Topic
from p2p_gnb.federation.peers import Federation
from p2p_gnb.ring.protocol.batching import moment_s
from p2p_gnb.ring.protocol.outcomes import Waiting
from p2p_gnb.ring.protocol.records import differences
from p2p_gnb.ring.protocol.signer import patience_s
from p2p_gnb.ring.transport.dial import Dial
from p2p_gnb.ring.transport.links import Links
from p2p_gnb.text import duration, listed

_QUIET_S = 1.0  # shorter waits are not worth a line
_REPEAT_S = 60.0
_MAX_LINES = 8


def diagnose(links: Links, dial: Dial) -> tuple[str, str] | None:
    """Return what is wrong with a dialled peer and what to do, if anything is known to be."""
    name = dial.peer.name
    if dial.trouble:
        return dial.trouble.about(dial.peer, dial.proxy)
    answer = links.answers.get(name)
    relay = links.peer.relay or dial.peer.relay
    if answer and (
        differs := differences(links.greeting.sections, answer.protocol, answer.sections, relay)
    ):
        return f"{name} {differs}", "every site needs the same peers.yaml and release"
    if answer and links.greeting.running and not answer.running:
        return f"{name} is running `check`", f"ask {name} to start `node`"
    return None


def _in_words(waiting: Waiting) -> str:
    parts = [f"waiting for {waiting.what}"]
    for names, state in ((waiting.working, "working"), (waiting.silent, "silent")):
        if names:
            parts.append(f"{listed(names)} {'are' if len(names) > 1 else 'is'} {state}")
    return "; ".join(parts)


class Commentary:
    """Logs who is awaited and why: when that changes, and now and then when it does not."""

    def __init__(self, links: Links, federation: Federation) -> None:
        self._links = links
        # While hellos are held back, peers that are here would be called absent.
        self._quiet_s = _QUIET_S + moment_s(federation, patience_s(federation))
        self._look_at: float | None = None
        self._repeat_at = 0.0
        self._said: set[str] = set()
        self._what = ""

    def restart(self) -> None:
        self._look_at, self._what = None, ""

    def is_due(self, now: float) -> bool:
        if self._look_at is None:
            self._look_at = now + self._quiet_s
        return now >= self._look_at

    def tell(self, waiting: Waiting | None, now: float) -> None:
        self._look_at = now + _QUIET_S
        if waiting is None:
            return
        if (what := _in_words(waiting)) != self._what or now >= self._repeat_at:
            self._what, self._repeat_at = what, now + _REPEAT_S
            if waiting.silent or waiting.is_longest or not waiting.working:
                left_s = max(1, round(waiting.deadline - now))
                what += f"; {duration(left_s if left_s < 120 else 60 * round(left_s / 60))} left"
            events.info(Topic.WAITING, what)
        lines = [(events.warn, remark) for remark in waiting.remarks[:_MAX_LINES]]
        lines += [
            (events.info, f"{seen}: {cure}")
            for seen, cure in self.findings()
            if seen not in waiting.remarks
        ]
        for tell, line in lines:
            if line not in self._said:
                tell(Topic.RING, line)
        self._said = {line for _, line in lines}

    def explained(self, error: P2PError) -> P2PError:
        """If this site's proxy let it reach nobody, the others are not to blame for the wait."""
        links = self._links
        if links.answers or links.callers or not any(dial.proxy for dial in links.dials):
            return error
        for seen, cure in self.findings()[:1]:
            return type(error)(f"{error.message}: {seen}", cure)
        return error

    def findings(self) -> list[tuple[str, str]]:
        found = (diagnose(self._links, dial) for dial in self._links.dials[:_MAX_LINES])
        return [finding for finding in found if finding]
