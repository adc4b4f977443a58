"""Tallies added over the members of a run: the one place that hands anything to the ring."""

import os
from collections.abc import Callable

from p2p_gnb.errors import FederationError, InputError, RunLost
from p2p_gnb.federation.peers import MAX_PEERS
from p2p_gnb.ring.driver import Ring
from p2p_gnb.ring.protocol.masks import Segment
from p2p_gnb.ring.protocol.outcomes import Roster
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import listed

# These are no fault of an analysis. The node stops, and keeps its journal for the next start.
RESUMABLE = InputError, MemoryError, OSError

_FAILURES_BYTES = MAX_PEERS // 8 + 2  # a bit for each member, and the room that any sum needs


class Members:
    """Once the ring itself has raised an error, the run is `lost`."""

    def __init__(self, ring: Ring, roster: Roster) -> None:
        self._ring, self.names, self.position = ring, [*roster.members], roster.position
        self.size, self.leads, self.lost = len(roster.members), roster.position == 0, False

    def count(self, name: str, own: Tally) -> Tally:
        """Return the total of a tally that is already at hand."""
        return self.sum(name, "", lambda: own, lambda: own)

    def sum(
        self,
        name: str,
        premise: str,
        own: Callable[[], Tally],
        blank: Callable[[], Tally],
        even_if_replayed: bool = False,
    ) -> Tally:
        """Return the total of every member's `own` tally. `blank` gives any tally of that layout.

        The sum succeeds only among members with the same `premise` and layout.
        If `own` fails at any member, all raise an error at this same sum, and so stay in step.
        A total that the journal holds from before a restart needs no `own`.
        """
        failure = None
        try:
            tally = own() if even_if_replayed or not self._ring.replayable else blank()
        except RESUMABLE:
            raise
        except Exception as error:
            tally, failure = blank(), error
        segments = [Segment(*part) for part in tally.flatten()]
        if failure:
            # Zeros would give a total without this site, to subtract from a later one with it.
            segments = [*map(_random, segments)]
        segments.append(Segment([bool(failure) << self.position], _FAILURES_BYTES))
        layout = [(key, part.values.shape, part.width) for key, part in tally.parts.items()]
        try:
            *totals, (failures,) = self._ring.sum(name, segments, f"{premise} {layout}")
        except BaseException as error:
            self.lost = True
            if isinstance(error, FederationError):
                lost = RunLost(*error.args)
                raise (lost.as_secondhand() if error.secondhand else lost) from None
            raise
        if not failures:
            return tally.refilled(totals)
        if failure:
            raise failure
        who = listed([member for i, member in enumerate(self.names) if failures >> i & 1])
        hint = f"ask {who}, whose screen says why"
        raise FederationError(f"{who} could not add to the sum of {name}", hint).as_secondhand()


def _random(like: Segment) -> Segment:
    drawn = (int.from_bytes(os.urandom(like.width)) for _ in like.values)
    return Segment([number % (2 * like.bias) - like.bias for number in drawn], like.width)
