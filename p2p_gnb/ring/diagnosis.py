"""Explaining the ring to a person: whom a peer is waiting for, and why a link fails.

`WaitReporter` does this during a run. `probe` does it for `check --network`, and exchanges only
greetings, so that it cannot disturb a run.
"""

import socket
import time
from typing import NamedTuple

from p2p_gnb.config.keys import Identity
from p2p_gnb.config.peers import Federation, Peer
from p2p_gnb.errors import P2PError
from p2p_gnb.ring.protocol.gossip import batching_delay_s
from p2p_gnb.ring.protocol.outcomes import Waiting
from p2p_gnb.ring.protocol.records import describe_mismatch
from p2p_gnb.ring.protocol.signer import patience_s
from p2p_gnb.ring.transport.links import Dial, Links, Transport
from p2p_gnb.ring.transport.proxy import Proxy
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import duration, listed

_QUIET_S = 1.0  # shorter waits are not worth a line
_REPEAT_S = 60.0
_MAX_LINES = 8


class WaitReporter:
    """Reports who is awaited and why: whenever that changes, and otherwise once a minute."""

    def __init__(self, links: Transport, federation: Federation) -> None:
        # A standing node reports the faults of its links itself.
        self._links = links if isinstance(links, Links) else None
        # While hellos are held back, peers that are here would be called absent.
        self._quiet_s = _QUIET_S + batching_delay_s(federation, patience_s(federation))
        self._check_at: float | None = None
        self._repeat_at = 0.0
        self._reported: set[str] = set()
        self._what = ""

    def restart(self) -> None:
        """Note that a new wait has begun, which is not reported unless it lasts."""
        self._check_at = None
        self._what = ""

    def is_due(self, now: float) -> bool:
        if self._check_at is None:
            self._check_at = now + self._quiet_s
        return now >= self._check_at

    def report(self, waiting: Waiting | None, now: float) -> None:
        """Report the wait, and any problem with a peer or a link that is new since last time."""
        self._check_at = now + _QUIET_S
        if waiting is None:
            return
        what = _describe_wait(waiting)
        if what != self._what or now >= self._repeat_at:
            self._what = what
            self._repeat_at = now + _REPEAT_S
            if waiting.silent or waiting.is_longest or not waiting.working:
                left_s = max(1, round(waiting.deadline - now))
                what += f"; {duration(left_s if left_s < 120 else 60 * round(left_s / 60))} left"
            events.info(Topic.WAITING, what)
        lines = [(events.warn, remark) for remark in waiting.remarks[:_MAX_LINES]]
        lines += [
            (events.info, f"{problem}: {hint}")
            for problem, hint in self._faults()
            if problem not in waiting.remarks
        ]
        for emit, line in lines:
            if line not in self._reported:
                emit(Topic.RING, line)
        self._reported = {line for _, line in lines}

    def with_proxy_fault(self, error: P2PError) -> P2PError:
        """Return `error`, adding why dialling failed if this site reached no peer by its proxy."""
        links = self._links
        if not links or links.answers or links.callers or not any(d.proxy for d in links.dials):
            return error
        faults = self._faults()
        if not faults:
            return error
        problem, hint = faults[0]
        return type(error)(f"{error.message}: {problem}", hint)

    def _faults(self) -> list[tuple[str, str]]:
        return link_faults(self._links) if self._links else []


def link_faults(links: Links) -> list[tuple[str, str]]:
    """Return the known problems with the nearest peers that are being dialled, each with a hint."""
    faults = [_diagnose(links, dial) for dial in links.dials[:_MAX_LINES]]
    return [fault for fault in faults if fault]


class Probe(NamedTuple):
    """The result of trying the link to one peer."""

    peer: Peer
    fault: tuple[str, str] | None  # the problem and a hint, or None if the link works
    unreachable: bool  # whether the peer may simply be away, or out of reach by design
    is_serving: bool


def probe(
    federation: Federation,
    identity: Identity,
    port: socket.socket | None,
    longest_s: float,
    proxy: Proxy | None = None,
) -> tuple[list[Probe], list[str]]:
    """Try the link to every peer that has an address, without joining a run.

    Return a Probe for each, in the order of dialling, and the names of the peers that dialled in.
    For up to `longest_s`, this waits for every peer's answer, and stays to answer their checks.
    """
    me = federation.peer_with(identity.public_key)
    links = Links(federation, identity, port, proxy, running=False)
    start = time.monotonic()
    has_reported = False
    try:
        while (now := time.monotonic()) < start + longest_s:
            links.turn(now)
            awaited = [
                peer.name
                for peer in federation.peers
                if peer != me and _is_awaited(links, peer, port)
            ]
            if not awaited:
                break
            if not has_reported and now > start + 1:
                has_reported = True
                events.info(
                    Topic.WAITING,
                    f"testing the links for up to {duration(longest_s)}; "
                    f"waiting for {listed(awaited)}",
                )
            links.wait(now, 0.2)
        probes = []
        for dial in links.dials:
            answer = links.answers.get(dial.peer.name)
            if answer:  # Ignore a later failure: the peer may have finished its own check.
                dial.failure = None
            elif dial.failure is None:
                dial.failure = dial.timeout_failure
            unreachable = dial.failure is not None and dial.failure.is_unreachable
            is_serving = answer is not None and answer.is_serving
            probes.append(Probe(dial.peer, _diagnose(links, dial), unreachable, is_serving))
        return probes, list(links.callers)
    finally:
        links.close()


def _is_awaited(links: Links, peer: Peer, port: socket.socket | None) -> bool:
    """Return whether a probe still needs an answer from this peer, or a call from it."""
    answer = links.answers.get(peer.name)
    if peer.address and answer is None:
        return True
    return bool(port) and peer.name not in links.callers and not (answer and answer.running)


def _diagnose(links: Links, dial: Dial) -> tuple[str, str] | None:
    """Return the problem with a dialled peer and a hint, if any problem is known."""
    name = dial.peer.name
    if dial.failure:
        return dial.failure.describe(dial.peer, dial.proxy)
    answer = links.answers.get(name)
    if answer is None:
        return None
    own = links.greeting
    has_no_study = links.peer.relay or dial.peer.relay or own.is_serving or answer.is_serving
    if mismatch := describe_mismatch(own.sections, answer.protocol, answer.sections, has_no_study):
        return f"{name} {mismatch}", "every site needs the same peers.yaml and release"
    if not own.running:
        return None
    hint = f"ask {name} to start `{'serve' if own.is_serving else 'node'}`"
    if not answer.running:
        return f"{name} is running `check`", hint
    if own.is_serving and not answer.is_serving:
        return f"{name} is running `node`", hint
    if answer.is_serving and not own.is_serving and dial.peer.is_site:
        return f"{name} is running `serve`", f"use `serve` and `propose` here too, or {hint}"
    return None


def _describe_wait(waiting: Waiting) -> str:
    parts = [f"waiting for {waiting.what}"]
    for names, state in ((waiting.working, "working"), (waiting.silent, "silent")):
        if names:
            parts.append(f"{listed(names)} {'are' if len(names) > 1 else 'is'} {state}")
    return "; ".join(parts)
