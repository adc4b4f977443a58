"""The `evaluation` and `privacy` sections of `peers.yaml`."""

from typing import Any, NamedTuple

from p2p_gnb.config.element import Element

MAX_PEERS = 256
MAX_FOLDS = 20
MAX_SEED = 2**32 - 1
MIN_COUNT = 3  # the default `min_count`, and the lowest that a site accepts without --min-count
FEWEST_SITES = 3  # that hide each one's part of a total: of two, each can subtract its own

# The values of `site_totals`.
HIDDEN = "hidden"
SHARED = "shared"

# Hints for unknown keys that people are likely to write.
_EVALUATION_HINTS = {
    **dict.fromkeys(["test_size", "test", "split"], "for a share to test on, write `holdout: 0.3`"),
    **dict.fromkeys(["cv", "k", "n_splits"], "for cross-validation, write `folds: 5`"),
    "random_state": "write `seed`",
}
_PRIVACY_HINTS = dict.fromkeys(
    ["k", "min_cell_size", "threshold"], "for the fewest people in a cell, write `min_count`"
)


class Evaluation(NamedTuple):
    """The `evaluation` section, which says how models are tested.

    `holdout` is the share of rows to test on. It is 0 under cross-validation, which has either
    `folds` random folds or, with `by_site`, a fold for each site. With `alone`, each site also fits
    a model on its own rows, to compare with the joint one.
    """

    holdout: float = 0.3
    seed: int = 0
    folds: int | None = None
    by_site: bool = False
    alone: bool = False

    @property
    def cross_validates(self) -> bool:
        return bool(self.folds or self.by_site)

    def plain(self) -> dict[str, Any]:
        """Return the section as plain data, without the options that are off."""
        flags = {"by_site": self.by_site or None, "alone": self.alone or None}
        return without_none(self._asdict() | flags)


class Privacy(NamedTuple):
    """The `privacy` section.

    `min_count` is the fewest people that a total may describe. `epsilon` turns on differential
    privacy, with `delta`, and `budget` limits the epsilon spent over all runs. `site_totals` says
    whether members may learn one another's own totals.
    """

    min_count: int | None = None
    epsilon: float | None = None
    delta: float = 1e-6
    budget: float | None = None
    site_totals: str = HIDDEN

    @property
    def least(self) -> int:
        """The fewest people that a shared total may describe: `min_count`, or else 1.

        It is always 1 under differential privacy, where no exact count is sent to check.
        """
        if self.epsilon:
            return 1
        return self.min_count or 1

    @property
    def is_guarded(self) -> bool:
        """Whether totals over too few people (fewer than `min_count`) are checked for."""
        return self.least > 1

    @property
    def shares_site_totals(self) -> bool:
        return self.site_totals == SHARED

    @property
    def guarantee(self) -> dict[str, float] | None:
        """The epsilon and delta of differential privacy, or None if no noise is added."""
        return {"epsilon": self.epsilon, "delta": self.delta} if self.epsilon else None

    def plain(self) -> dict[str, Any]:
        """Return the section as plain data, without the options that do not apply."""
        entries = without_none(self._asdict())
        if not self.epsilon:
            del entries["delta"]
        if not self.shares_site_totals:  # so that a file without the key keeps its digest
            del entries["site_totals"]
        return entries


def without_none(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}


def read_evaluation(element: Element, default: Evaluation) -> Evaluation:
    """Read an `evaluation` section. Whatever it leaves out comes from the `default`."""
    fields = element.fields(*Evaluation._fields, hints=_EVALUATION_HINTS)
    evaluation = default
    if "seed" in fields:
        evaluation = evaluation._replace(seed=fields["seed"].integer(0, MAX_SEED))
    if "holdout" in fields:
        evaluation = evaluation._replace(holdout=fields["holdout"].number(0, 1), folds=None)
        if evaluation.holdout == 1:
            hint = "give the share of rows to test on, such as 0.3"
            raise fields["holdout"].error("a holdout of 1 leaves no rows to train on", hint)
    if "folds" in fields:
        if "holdout" in fields and evaluation.holdout:
            raise fields["folds"].error("give `folds` or `holdout`, not both", "remove one")
        evaluation = evaluation._replace(holdout=0.0, folds=fields["folds"].integer(2, MAX_FOLDS))
    if "by_site" in fields and fields["by_site"].flag():
        if "folds" in fields or ("holdout" in fields and evaluation.holdout):
            problem = "by_site tests on each site in turn, so it cannot go with folds or a holdout"
            raise fields["by_site"].error(problem, "keep only one of by_site, folds and holdout")
        evaluation = Evaluation(0.0, evaluation.seed, by_site=True)
    if "alone" in fields and fields["alone"].flag():
        if evaluation.by_site:
            problem = "`alone` trains on a site's own rows, but `by_site` tests on all of them"
            raise fields["alone"].error(problem, "use `folds` in place of by_site")
        evaluation = evaluation._replace(alone=True)
    return evaluation


def read_privacy(element: Element) -> Privacy:
    fields = element.fields(*Privacy._fields, hints=_PRIVACY_HINTS)
    privacy = Privacy(fields["min_count"].integer(1, 10**9) if "min_count" in fields else None)
    if "site_totals" in fields:
        privacy = privacy._replace(site_totals=fields["site_totals"].choice([HIDDEN, SHARED]))
    if "epsilon" not in fields:
        for key in fields.keys() & {"delta", "budget"}:
            raise fields[key].error(f"{key} means nothing without epsilon", "add `epsilon: 1.0`")
        return privacy
    privacy = privacy._replace(epsilon=fields["epsilon"].number(0.001, 100))
    if "delta" in fields:
        privacy = privacy._replace(delta=fields["delta"].number(1e-15, 0.01))
    if "budget" in fields:
        privacy = privacy._replace(budget=fields["budget"].number(privacy.epsilon or 0))
    return privacy
