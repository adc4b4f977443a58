"""`splits: proposed`: members take turns to propose shapes, and only the leaves are summed.

One sum carries a round's leaves, the next round's shapes, and the loss on held-out rows. Every
member can work out every prediction, so an exact total of gradients is an equation in people's
outcomes, and a few hundred trees give enough of them to solve. So a site adds up a secret half of
its rows, leaves out any leaf in which it has few, and adds noise. Without the noise, a total's last
digits would tell which rows were in the half.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.trees.bins import Bins
from p2p_gnb.analyses.trees.kernels.leaves import COUNT, Shrinkage
from p2p_gnb.analyses.trees.leaves import Leaves
from p2p_gnb.analyses.trees.losses import Loss
from p2p_gnb.analyses.trees.proposing import Proposer
from p2p_gnb.analyses.trees.settings import LEAVES, Settings, fewest_rows
from p2p_gnb.analyses.trees.shapes import Shapes
from p2p_gnb.analyses.trees.shards import Shards
from p2p_gnb.analyses.trees.tree import Round
from p2p_gnb.batch import Array, Floats, Ints, Rows, Words
from p2p_gnb.stats import draws
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Part, Tally

# The noise in a leaf's gradient, to which one person's class adds 0 or 1: at first, and at least.
_NOISE, _LEAST_NOISE = 4.0, 0.5
_LEANING = 1.25  # for each unit of noise
_CHANCE = 3.0  # above 1, since a proposer chose the splits that suit its own part of the totals
_UNIT, _WIDTH = 2.0**-8, 6  # a total's step, and its bytes
_ROWS_A_TREE = 18  # more trees than this allows would give a member too many equations
_LEAST_STEPS = 4.5  # the total of the trees' learning rates before training may stop


class Sent(NamedTuple):
    """(leaves, 3) totals; the held-out rows' total loss and their number; the next shapes."""

    leaves: Floats
    held_out: Floats
    shapes: Words


@dataclass(frozen=True)
class _RoundSum(Statistic[Sent]):
    """`own` is not called in a replay, so no shape or noise is drawn twice for one sum."""

    own: Callable[[], Sent]
    zeros: Sent

    def tally(self, rows: Rows) -> Tally:
        return _tally(self.own())

    def blank(self, no_rows: Rows) -> Tally:
        return _tally(self.zeros)

    def read(self, total: Tally, noise: float) -> Sent:
        return Sent(total["leaves"] * _UNIT, total["held_out"] * _UNIT, total["shapes"])


def _tally(sent: Sent) -> Tally:
    leaves, held_out = (np.rint(each / _UNIT).astype(np.int64) for each in sent[:2])
    return Tally(leaves=Part(leaves, _WIDTH), held_out=Part(held_out), shapes=Part(sent.shapes, 8))


def held_out_by(cohort: Cohort, rows: float) -> Callable[[Ints], Array]:
    """Return what marks, by their positions, the rows that only judge the trees."""
    table, share = draws.secret_table(cohort.secret), min(0.1, 12 / math.sqrt(rows))
    return lambda positions: draws.looked_up(table, positions) < share


def boost(
    cohort: Cohort, rows: Shards, bins: Bins, loss: Loss, settings: Settings
) -> Iterator[Round]:
    """The held-out rows say when three quarters of the trees are grown, and then train the rest."""
    site, losses = _Site(cohort, rows, bins, loss, settings), list[float]()
    size, outputs = settings.leaves(loss.rows), len(loss.outputs)
    shapes, turns = Shapes.unsplit(0, size, bins), range(0)
    last, is_judging = settings.trees, True
    while turns or not turns.stop:
        leaves, grown = Leaves(shapes, rows, bins, loss, settings), turns.stop
        turns = range(grown, min(grown + settings.together, last))
        blank = Shapes.unsplit(len(turns) * outputs, size, bins)
        noise = _noise(loss, losses) if cohort.members > 1 else 0.0
        dispersion = max(losses[-1], 1e-6) if loss.is_squared and losses else 1.0
        own = partial(site.part, leaves, blank, turns, noise, dispersion)
        zeros = Sent(np.zeros((leaves.count, 3)), np.zeros(2), blank.to_words())
        total = cohort.total(LEAVES, _RoundSum(own, zeros))
        shapes = blank.from_words(total.shapes, bins)
        if not grown:  # the first sum has only shapes
            continue

        in_total = noise * math.sqrt(cohort.members / max(cohort.members - 1, 1))
        trees = leaves.grow(
            total.leaves, Shrinkage(in_total, dispersion, _LEANING * in_total, _CHANCE)
        )
        summed, judges = total.held_out.tolist()
        if is_judging:
            losses.append(max(summed, 0) / judges if judges else loss.first_loss)
        reported = [losses[-1] * loss.scale * loss.scale] if judges else []
        counted = total.leaves[:, COUNT].sum() / len(trees)
        yield Round(trees, reported, left_out=1 - 2 * counted / loss.rows)
        if is_judging and (4 * grown >= 3 * last or _is_enough(losses, judges, loss, settings)):
            is_judging, last = False, min(last, max(turns.stop, 4 * grown // 3))
            rows.release()


def _unexplained(loss: Loss, losses: Sequence[float]) -> float:
    """The share of the loss that is left. The less, the less totals can add to the predictions."""
    return min(losses[-1] / loss.first_loss, 1) if losses else 1


def _noise(loss: Loss, losses: Sequence[float]) -> float:
    """Return the noise that hides the others' rows from any one member."""
    share = _unexplained(loss, losses) / max(len(loss.outputs) - 1, 1)
    return max(_NOISE * math.sqrt(share), _LEAST_NOISE)


def _is_enough(losses: Sequence[float], judges: float, loss: Loss, settings: Settings) -> bool:
    """Whether more trees would gain little on the `judges`, the held-out rows, or tell too much."""
    trees = (len(losses) - 1) * settings.together
    if trees * settings.learning_rate < _LEAST_STEPS:
        return False
    tells_much = trees * _unexplained(loss, losses) * _ROWS_A_TREE > loss.rows
    return tells_much or _has_levelled(losses, judges)


def _has_levelled(losses: Sequence[float], judges: float) -> bool:
    """Whether the later half of the rounds lowered the judges' total loss by under one row's."""
    halfway = losses[(len(losses) - 1) // 2]
    return (halfway - losses[-1]) * judges <= halfway


class _Site:
    """What one member adds to each sum. A site alone hides nothing from itself."""

    def __init__(
        self, cohort: Cohort, rows: Shards, bins: Bins, loss: Loss, settings: Settings
    ) -> None:
        self._cohort, self._rows, self._loss = cohort, rows, loss
        self._fewest = fewest_rows(cohort)
        self._proposer = Proposer(rows, bins, loss, settings, self._fewest)

    def part(
        self, leaves: Leaves, blank: Shapes, turns: range, noise: float, dispersion: float
    ) -> Sent:
        cohort, loss, held_out = self._cohort, self._loss, self._rows.held_out
        self._rows.measure()
        shapes, outputs = Shapes(blank.feature.copy(), blank.left.copy()), len(loss.outputs)
        for tree in range(len(shapes.feature)):
            if turns[tree // outputs] % cohort.members == cohort.position:
                self._proposer.propose(shapes, tree, dispersion)

        own = leaves.add_up(halves=cohort.members > 1)
        own[own[:, COUNT] < self._fewest] = 0
        totals = own * np.array([loss.gradient_unit, loss.hessian_unit, 1])
        # A member knows its own noise, so the others' must be enough.
        noise /= math.sqrt(max(cohort.members - 1, 1))
        spread = noise * np.array([1, 1 / 2 if loss.is_squared else 1 / 8, 1 / 2])
        totals += spread * draws.fresh_normal(totals.size).reshape(totals.shape)
        summed = held_out.measure() * loss.loss_unit + noise / 16 * draws.fresh_normal(1)[0]
        return Sent(totals, np.array([summed, len(held_out.bins)]), shapes.to_words())
