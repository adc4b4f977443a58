"""What a regression adds to its estimates: the figures of its fit, and its family's cautions."""

from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.analyses.linear.estimates import Estimates, on_which_rows
from p2p_gnb.analyses.regression.families import POISSON, Family
from p2p_gnb.analyses.regression.inference import Inferred, freedom
from p2p_gnb.analyses.rounds import History
from p2p_gnb.sections import Section, significant

_OVERDISPERSED = 2  # the deviance, over its degrees of freedom
_PERFECT = 1e-24  # of the variance: residuals that are no more than rounding

_TITLES = {
    "deviance": "Deviance",
    "null_deviance": "with the intercept alone",
    "aic": "AIC",
    "r2": "R²",
    "adjusted_r2": "adjusted R²",
    "residual_sd": "residual standard deviation",
}


class Findings(NamedTuple):
    estimates: Estimates
    family: Family
    inferred: Inferred
    history: History
    left_out: int

    @property
    def figures(self) -> dict[str, float]:
        found, null = self.inferred, self.history.losses[0]  # the rounds start at the intercept's
        return self.family.figures(found.loss, null, found.saturated, found.rank)

    def cautions(self, has_repeats: bool) -> Iterator[str]:
        family, found = self.family, self.inferred
        yield from self.estimates.cautions(family.events, has_repeats)
        if family.name == POISSON and not self.estimates.robust:
            spread = self.figures["deviance"] / (family.rows - found.rank)
            if spread > _OVERDISPERSED:
                yield (
                    f"the counts vary about {significant(spread)} times as much as a Poisson model "
                    "allows, so its errors are too small: set `errors: robust`"
                )
        if family.is_linear and found.loss < _PERFECT:
            yield "the terms fit the outcome perfectly, so errors and p-values are only rounding"

    def sections(self) -> Iterator[Section]:
        family = self.family
        lead = f"{family.subject}, {on_which_rows(family.rows, self.left_out)}"
        shown = significant if family.is_linear else "{:,.2f}".format
        fit = ", ".join(f"{_TITLES[k]} {shown(v)}" for k, v in self.figures.items()) + "."
        degrees = freedom(family, self.inferred.rank, self.estimates.clusters)
        law = f"t with {degrees:,.0f} degrees of freedom" if family.is_linear else "the normal"
        return self.estimates.sections(lead, fit, "HC0", law)
