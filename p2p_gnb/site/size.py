"""What a study will cost, worked out from the sums that it declares.

Limits on classes, features and folds do not bound their product. This one does, from `peers.yaml`
alone, so that a study is refused before any site has read its table or waited for the others.
"""

from collections.abc import Iterator
from typing import NamedTuple

from p2p_gnb.analyses.contract import Analysis
from p2p_gnb.federation.element import Element
from p2p_gnb.federation.settings import Evaluation, Privacy
from p2p_gnb.privacy import budget
from p2p_gnb.site.rows.holdout import fold_count
from p2p_gnb.stats.release import Release

# docs/configuration.md has what each costs. The first two also keep a sum small enough to send.
MAX_CELLS = 400_000  # in a sum of moments, where a category takes a tenth of the room of a number
MAX_IN_A_SUM = 8_000_000
MAX_KEPT = 24_000_000  # by all analyses, since a site has their totals until it has reported
MAX_DRAWS = 15_000_000  # of noise, which is exact and so slow


class Cost(NamedTuple):
    """Of one release in a whole run, in numbers."""

    name: str
    kept: int
    draws: int

    @classmethod
    def of(cls, release: Release, evaluation: Evaluation, privacy: Privacy) -> "Cost":
        """Other sums pass one at a time, and their kinds limit them: most declare far too much."""
        is_stacked = release.statistic or release.side.is_scored
        size = release.size * (fold_count(evaluation, release.side) if is_stacked else 1)
        sums = release.times * budget.fits(release, evaluation.folds or 0)
        return cls(release.name, size * bool(is_stacked), size * sums * bool(privacy.epsilon))


class Account:
    """Adds up a study's analyses. With `by_site`, `evaluation` has a fold for each site."""

    def __init__(self, evaluation: Evaluation, privacy: Privacy) -> None:
        self._evaluation, self._privacy, self._costs = evaluation, privacy, list[Cost]()

    def add(self, analysis: Analysis, where: Element) -> None:
        """Refuse the analysis, at `where`, if it takes the study past a limit."""
        evaluation, privacy = self._evaluation, self._privacy
        releases = budget.released(analysis.releases(), evaluation, privacy)
        costs = [Cost.of(release, evaluation, privacy) for release in releases]
        self._costs += costs
        for problem, size, limit, cure in self._measures(analysis, costs):
            if size > limit:
                problem = problem.format(f"{size:,.0f}")
                raise where.error(f"{problem}, and the limit is {limit:,}", cure)

    def _measures(
        self, analysis: Analysis, costs: list[Cost]
    ) -> Iterator[tuple[str, float, int, str]]:
        schema, folds = analysis.schema, self._evaluation.folds or 1
        fewer = "use fewer folds, a holdout, or fewer" if folds > 1 else "use fewer"
        if self._evaluation.by_site:
            fewer = "by_site makes a fold of each site: use a holdout, or fewer"
        width = len(schema.numeric) + sum(len(each.categories) for each in schema.features) / 10
        cells = schema.strata * width * (folds if analysis.outcome_types(None) else 1)
        yield (
            "classes times features times folds is {}",
            cells,
            MAX_CELLS,
            "use fewer of one of them",
        )

        for name, kept, _ in costs:
            over = f", over {folds} folds," * (folds > 1)
            problem = f"the sum of {name}{over} would hold {{}} numbers"
            yield problem, kept, MAX_IN_A_SUM, f"{fewer} classes"

        kept = sum(cost.kept for cost in self._costs)
        problem = "with this analysis, a site would keep {} numbers of the study's sums"
        yield problem, kept, MAX_KEPT, f"{fewer} analyses, classes or features"

        draws = sum(cost.draws for cost in self._costs)
        cure = f"{fewer} classes, features or analyses"
        cure += "; or lower `max_rounds`" * ("max_rounds" in analysis.settings())
        yield "with epsilon, each site would draw noise for {} numbers", draws, MAX_DRAWS, cure
