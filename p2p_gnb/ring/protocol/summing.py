"""One member's part in a run's sums. Each piece of a vector takes a step, and has its own total.

The rule that carries both privacy and agreement is kept here:

    Under one run secret a peer adds to one roster only, and to each sum one vector only.
"""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Words
from p2p_gnb.errors import FederationError
from p2p_gnb.ring.protocol import masks, records, vectors
from p2p_gnb.ring.protocol.outcomes import Roster
from p2p_gnb.ring.protocol.records import Body, Lap, Proposal, Record, Total
from p2p_gnb.ring.protocol.signer import Part, Signer
from p2p_gnb.ring.protocol.vectors import WORD, Piece
from p2p_gnb.sodium import NONCE_BYTES, derive, seal, unseal
from p2p_gnb.text import printable

_SHAPES_BYTES = 32 << 10


class Addend(NamedTuple):
    """A sum succeeds only among members that give one `name`, `premise` and `shapes`.

    Members whose `shapes` differ are told how. The sum overwrites the `pieces`.
    """

    name: str
    pieces: Sequence[Piece]
    premise: str = ""
    shapes: Sequence[str] = ()


class _Step(NamedTuple):
    context: bytes  # binds masks and keys to the run, the step and what is being summed
    size: int
    lanes: int


class Sums:
    """`name` is that of the sum in progress, and `replayable` the steps left in the journal."""

    def __init__(
        self,
        signer: Signer,
        proposal: Record[Proposal],
        roster: Roster,
        journalled: Sequence[bytes],
        part: Part | None,
    ) -> None:
        self._signer, self._roster, self._names = signer, roster, [*roster.members]
        self._held_laps, self._held_totals = signer.gossip.held(Lap), signer.gossip.held(Total)
        seats, position, last = proposal.body.seats, roster.position, len(self._names) - 1
        self._shared = [signer.secret.shared_with(seat.run_key) for seat in seats]
        sealing = derive("roster", self._shared[self._names.index(proposal.author)])
        if not (totals_key := unseal(sealing, seats[position].sealed_key)):
            raise _disagreement("the roster")
        self._totals_key, self._at_once = bytes(totals_key), proposal.body.at_once
        targets = [last if self._at_once else place + 1 for place in range(last)]
        self._sources = [place for place, target in enumerate(targets) if target == position]
        self._target = targets[position] if position < last else None
        self._journalled, self._part = journalled, part
        self._sealed_shapes = lru_cache(maxsize=2)(self._seal_shapes)  # rounds repeat
        self._shapes = self._first_context = b""
        self._steps: list[_Step] = []  # those still to take, the next one last
        self._totals: list[Words] = []
        self.name, self.step, self.replayable, self.has_passed = "", 0, len(journalled), False

    def add(self, addend: Addend) -> None:
        (self.name, pieces, premise, shapes), (run, _, position) = addend, self._roster
        self._shapes = "\n".join(shapes).encode()
        about = self._totals_key, self.name.encode(), premise.encode(), self._shapes
        contexts = [
            derive("sum", run, (self.step + i).to_bytes(8), *about) for i in range(len(pieces))
        ]
        # Never add twice, not even a recomputed vector after a restart: two vectors under one
        # mask would show their difference. The journalled one is used instead.
        part = self._part
        if not (self.replayable or (part and part.step == self.step)):
            for piece, context in zip(pieces, contexts, strict=True):
                masks.apply(piece, self._shared, position, context)
            sequence, nonce = self._signer.reserve(len(pieces)), self._signer.entropy(NONCE_BYTES)
            self._part = Part(self.step, sequence, contexts[0], nonce, [p.words for p in pieces])
            self._signer.writes.append(self._part)
        self._first_context = contexts[0]
        sizes = [(words.nbytes, lanes) for words, lanes in pieces]
        self._steps = [_Step(c, *size) for c, size in zip(contexts, sizes, strict=True)][::-1]

    def advance(self) -> list[Words] | None:
        """Take the step if it can be taken, and return the sum's total once that is whole."""
        while self.replayable and self._steps:
            self.replayable -= 1
            journalled = records.decode(self._journalled[self.step], self._signer.gossip.names)
            self._take(self._opened(journalled, _changed))
        if self._steps:
            self._sum_a_piece()
        if self._steps:
            return None
        if self._part and self._part.step < self.step:
            self._part = None
        totals, self._totals, self.name = self._totals, [], ""
        return totals

    def _sum_a_piece(self) -> None:
        if total := self._total():
            words = self._opened(total, _disagreement)
        elif not self.has_passed and self._has_every_lap():
            words = self._pass_on()
            total = self._total()  # which the last member has just made
        if total:
            self._signer.totals.append(total.raw)
            self._take(words)

    def _has_every_lap(self) -> bool:
        for place in self._sources:
            lap = self._held_laps.get(self._names[place])
            if not lap or lap.body.step != self.step or lap.body.run != self._roster.run:
                return False
        return True

    def _take(self, words: Words) -> None:
        self._steps.pop()
        self._totals.append(words)
        self.step, self.has_passed = self.step + 1, False

    def _pass_on(self) -> Words:
        """Add this member's piece to the laps that it is sent."""
        (run, members, _), (context, _, lanes), part = self._roster, self._steps[-1], self._part
        if part is None or part.context != self._first_context:
            raise _changed(self.name)
        words, sequence = part.pieces[len(self._totals)], part.sequence - len(self._steps) + 1
        if self._sources:
            words = words.copy()  # since the Part may not be on disk yet
            vectors.add(Piece(words, lanes), map(self._lap_from, self._sources))
        self.has_passed = True
        if (target := self._target) is None:
            sealed = seal(derive("total", self._totals_key, context), words.data, part.nonce)
            self._signer.pass_on(Total(run, self.step), sealed, sequence)
        else:  # a lap needs no seal: it still holds its members' masks with the last one
            to, shapes = members[self._names[target]], self._sealed_shapes(target, self._shapes)
            self._signer.pass_on(Lap(run, self.step, to, context, shapes), words.data, sequence)
        return words

    def _seal_shapes(self, target: int, text: bytes) -> bytes:
        return text and bytes(seal(derive("shapes", self._shared[target]), text[:_SHAPES_BYTES]))

    def _lap_from(self, place: int) -> Words:
        lap, step = self._held_laps[self._names[place]], self._steps[-1]
        if lap.body.context == step.context and len(payload := lap.payload) == step.size:
            return np.frombuffer(payload, WORD)
        theirs = bytes(unseal(derive("shapes", self._shared[place]), lap.body.shapes) or b"")
        lines = (
            text[:_SHAPES_BYTES].decode(errors="replace").splitlines()
            for text in (theirs, self._shapes)
        )
        for there, here in zip_longest(*lines, fillvalue="no more"):
            if there != here:
                raise FederationError(
                    f"the members' shapes differ in {self.name}: {lap.author} has "
                    f"{printable(there)}, where {self._signer.name} has {here}",
                    "every member must make the same calls, with the same shapes, types and labels",
                )
        raise _disagreement(self.name)

    def _opened(self, total: Record[Body], error: Callable[[str], FederationError]) -> Words:
        context, size, _ = self._steps[-1]
        plain = unseal(derive("total", self._totals_key, context), total.payload)
        if plain is None or len(plain) != size:
            raise error(self.name)
        return np.frombuffer(plain, WORD)

    def _total(self) -> Record[Total] | None:
        total = self._held_totals.get(self._names[-1])
        return total if total and total.body == (self._roster.run, self.step) else None

    def has_fallen_behind(self) -> bool:
        """A total needs this member's lap, which follows its journalling of the one before."""
        if not (total := self._held_totals.get(self._names[-1])):
            return False
        return total.body.step > self.step + self.replayable and total.body.run == self._roster.run

    def awaited(self, passed: Collection[str]) -> list[str]:
        """Name those whose turn it is, given some who have added."""
        *others, last = self._names
        if self._at_once:
            return [name for name in others if name not in passed] or [last]
        return [self._names[max((i + 1 for i, n in enumerate(others) if n in passed), default=0)]]


def _changed(name: str) -> FederationError:
    return FederationError(
        f"the sum of {name} is not what it was before this peer was restarted",
        "the program has changed, so all start again",
    )


def _disagreement(what: str) -> FederationError:
    return FederationError(
        f"the members disagree about {what}",
        "install one release at every site, and all start again",
    )
