"""`imputations`: filling in the features' missing values several times, by chained equations.

Each *chain* is one completed table. In each round the sites sum what `stats/chains.py` needs of all
their completed rows, for every chain at once, and each site then draws its own missing values anew.
Every sum is thus over the same rows. One over the rows that have some value would differ from the
others by the few that lack it.

Two rounds' totals do differ, by the redrawn rows times their changes. Over many rounds that would
show those rows, if they were few. So under the guard a few keep their first draw, which a site
makes from its own rows before anything is summed. A category that is imputed for just one or two
people would show them too, so those are given another.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.analyses import own_cells, pooled
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.derived_terms import DerivedTerms
from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.linear.checks import CannotFit, quoted_list
from p2p_gnb.analyses.linear.fitting import Account, Prepared, RegressionFit, Specification
from p2p_gnb.batch import Array, Batch, Floats, M, Rows, batches_of
from p2p_gnb.config.schema import Schema
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.chains import Chains, Encoding
from p2p_gnb.stats.draws import SecretDraws
from p2p_gnb.stats.likelihood import design_size
from p2p_gnb.stats.moments import Summary
from p2p_gnb.stats.release import Release
from p2p_gnb.stats.statistic import OfRows, Reals
from p2p_gnb.stats.survival import cumulative_hazards, times_and_events
from p2p_gnb.util.sodium import derive
from p2p_gnb.util.text import listed, quoted, to_csv

FILE = "imputation.csv"

_MAX_NUMBERS = 2_000_000  # in one round's sum

_ROUND_SUM = "imputation round"
_CELLS_SUM = "rows to redraw"
_LEVELS_SUM = "imputed categories"

_FURTHER_PREDICTORS = 4  # two for the outcome, and the logs of an exposure and a weight
_NOISE = 2.0  # its SD, as a multiple of one row's
_OFTEN_MISSING = 0.1
_MAX_DISPERSION = 5  # of counts: their variance over their mean
_MAX_ROUNDS = 60
_MAX_PASSES = 50  # to find the rows to redraw
_FORGOTTEN = 0.01  # the share of its first draws that a chain may still remember


def releases(schema: Schema, derived: DerivedTerms, times: int) -> list[Release]:
    """Declare the sums that `impute` makes."""
    reveals = (
        "in each round of each imputation, the cross-products of the completed rows, and a noisy "
        "gradient of the model of each categorical feature"
    )
    cells = len(schema.features) * len(own_cells.category_names(schema))
    return [
        Release(_ROUND_SUM, (reveals,), times * _chain_size(schema, derived), _MAX_ROUNDS),
        own_cells.release(_CELLS_SUM, "in a category and lack a value", cells, _MAX_PASSES),
        own_cells.release(_LEVELS_SUM, "imputed a category", cells, 2 * _MAX_PASSES),
    ]


def check_size(entry: Entry, schema: Schema, derived: DerivedTerms, times: int) -> None:
    """Raise an error if a round's sum would be too large to send quickly."""
    size = times * _chain_size(schema, derived)
    if size > _MAX_NUMBERS:
        raise entry.fields["imputations"].error(
            f"each round of these imputations would sum {size:,} numbers, and the limit is "
            f"{_MAX_NUMBERS:,}",
            "ask for fewer `imputations`, or list fewer `features`",
        )


def _chain_size(schema: Schema, derived: DerivedTerms) -> int:
    partners = dict.fromkeys(column for pair in derived.pairs(schema) for column in pair)
    inputs = design_size(schema) + _FURTHER_PREDICTORS
    inputs += 2 * sum(len(column.categories) or 1 for column in partners)
    categories = sum(len(feature.categories) or 2 for feature in schema.features)
    return inputs * (inputs + 1) // 2 + 2 * categories * inputs


def impute(
    cohort: Cohort,
    specification: Specification,
    prepared: Prepared,
    derived: DerivedTerms,
    times: int,
    within_sites: bool,
) -> list[Rows]:
    """Return `times` completed versions of the site's rows, or just the rows if none lacks a value.

    With `within_sites`, each site has its own intercept in every model of a missing value.
    """
    schema, summary = prepared.schema, prepared.summary
    n_rows = float(summary.rows.sum())
    missing = missing_counts(schema, summary)
    if not missing:
        return list(prepared.versions)
    if empty := [schema.features[i].name for i, count in missing.items() if count == n_rows]:
        detail = f"no row has a value of {quoted_list(empty)}"
        raise CannotFit.because("nothing to impute from", detail, "leave that out of `features`")

    # Such rows pin down their own missing values far more tightly than these models can know.
    is_count = specification.family_type.is_count
    if is_count and _is_uneven(summary.overall_mean[-1], summary.overall_variance[-1]):
        raise CannotFit.because(
            "counts too uneven to impute from",
            "some rows have far more events than most, and imputing them would weaken every effect",
            "remove `imputations`: the complete rows give the right rate ratios, unless whether a "
            "value is missing depends on the count",
        )

    batch = Batch.join(batches_of(prepared.versions[0]))
    encodings = Encoding.of_features(schema, summary)
    outcome = _outcome_predictors(specification, prepared, batch)
    further = [outcome, _row_predictors(specification, prepared, batch)]
    # If an effect differs by sex, then so does how the outcome predicts that feature.
    for index in _complete_partners(schema, derived, missing):
        further += [partner * outcome for partner in encodings[index].inputs(batch.values[index])]
    draws = SecretDraws(derive("imputations", cohort.secret))
    is_guarded = cohort.least > 1
    # The noise that any one member does not know adds up to `_NOISE`.
    noise = _NOISE / math.sqrt(max(cohort.members - 1, 1)) if is_guarded else 0.0
    chains = Chains(
        batch.values,
        encodings,
        list(missing),
        np.vstack(further),
        times,
        within_sites,
        draws,
        noise,
    )
    if is_guarded:
        _leave_rare_categories(cohort, chains)
        chains.redraw_only(_safe_to_redraw(cohort, schema, batch, list(missing), chains.n_inputs))

    n_rounds = _rounds_needed(max(missing.values()) / n_rows)
    for number in range(n_rounds):
        totals = cohort.total(_ROUND_SUM, Reals.given(chains.sums(n_rows)))
        chains.redraw(totals, n_rows, seed=number)
        cohort.progress("imputing", (number + 1) / n_rounds)
    if is_guarded:
        _leave_rare_categories(cohort, chains)
    return [_Completed(batch, chains, chain) for chain in range(times)]


def _is_uneven(mean: float, variance: float) -> bool:
    """Return whether counts have a long tail, beyond what chance alone would give small ones."""
    return variance > max(_MAX_DISPERSION * mean, mean * mean)


def missing_counts(schema: Schema, summary: Summary) -> dict[int, int]:
    """Return how many rows lack each feature that any do, by the feature's index."""
    known = dict(zip(schema.numeric, summary.known.sum(axis=0).tolist(), strict=False))
    known |= dict(zip(schema.categorical, map(np.sum, summary.categories), strict=True))
    counts = {index: int(summary.rows.sum() - known[index]) for index in sorted(known)}
    return {index: count for index, count in counts.items() if count}


def own_summary(alone: Cohort, imputed: Prepared, observed: Summary, exposure: str) -> Summary:
    """Return the summary with which to fit this site's imputed rows alone.

    A fit drops the terms that its summary has no values of. So it gets that of the completed rows,
    unless the site has no value of the `exposure`, whose effect here would be wholly imputed.
    """
    schema = imputed.schema
    place = [feature.name for feature in schema.features].index(exposure)
    if missing_counts(schema, observed).get(place) == observed.rows.sum():
        return observed
    moments = pooled.moments_statistic(schema)
    return alone.total("completed rows", OfRows(moments, imputed.versions[0], Batch.empty(schema)))


def _rounds_needed(missing_share: float) -> int:
    """Return enough rounds for a chain to forget its start.

    A round keeps about the share of the information that is missing. That can be more than the
    share of the values, so take it to lie halfway from there to 1.
    """
    kept = (1 + missing_share) / 2
    remembered, n_rounds = 1.0, 0
    while remembered > _FORGOTTEN and n_rounds < _MAX_ROUNDS:
        remembered *= kept
        n_rounds += 1
    return n_rounds


def _complete_partners(
    schema: Schema, derived: DerivedTerms, missing: Collection[int]
) -> list[int]:
    """Return the indices of the complete features that interact with an incomplete one."""
    index = {feature.name: place for place, feature in enumerate(schema.features)}
    pairs = [(index[first], index[second]) for first, second in derived.interactions]
    pairs += [(second, first) for first, second in pairs]
    return sorted({other for one, other in pairs if one in missing and other not in missing})


def _outcome_predictors(specification: Specification, prepared: Prepared, batch: Batch) -> Floats:
    """Return the outcome as predictors of a missing value, with shape (predictors, rows).

    Without it, imputed values would be unrelated to the outcome, and every effect too small. A time
    to an event enters as White and Royston advise: the event, and the site's cumulative hazard.
    """
    schema, summary = prepared.schema, prepared.summary
    mean, variance = summary.overall_mean[-1:], summary.overall_variance[-1:]
    predictors: list[Array] = []
    if schema.class_names:
        predictors.append(batch.labels - summary.rows[1] / summary.rows.sum())
    elif specification.family_type.is_count:
        predictors.append(np.log1p(batch.values[-1]) - np.log1p(mean))
    else:
        predictors.append((batch.values[-1] - mean) / (np.sqrt(variance[0]) or 1))
    if schema.outcomes:
        predictors.append(cumulative_hazards(*times_and_events(schema, batch)))
    return np.array(predictors)


def _row_predictors(specification: Specification, prepared: Prepared, batch: Batch) -> Floats:
    """Return the logs of any exposure and any weight, with shape (predictors, rows)."""
    schema, summary = prepared.schema, prepared.summary
    predictors = []
    for index, mean_value in zip(schema.numeric, summary.overall_mean, strict=False):
        if schema.features[index].name == specification.exposure:
            predictors.append(np.log(batch.values[index] / mean_value))
    if batch.row_weights is not None:
        predictors.append(np.log(batch.row_weights))
    return np.reshape(predictors, (len(predictors), batch.rows))


def _leave_rare_categories(cohort: Cohort, chains: Chains) -> None:
    """Change imputed categories until each has been given to enough people, or to nobody."""
    own = chains.rows_by_level()
    to_avoid = np.zeros(len(own), bool)
    for attempt in range(_MAX_PASSES):
        if not len(own) or not (small := cohort.small_cells(_LEVELS_SUM, own, cohort.least)).any():
            return
        to_avoid |= small
        # If moving the few is not enough, sites that have a few more move theirs too.
        few = cohort.least * (1 + attempt // 5)
        chains.leave_levels(small & (own < few), to_avoid, attempt)
        own = chains.rows_by_level()
    raise own_cells.refusal(
        "for min_count, too few people lack some categorical feature for it to be imputed",
        "leave them out with `where: not missing(COLUMN)`, for each such feature that few lack",
    )


def _safe_to_redraw(
    cohort: Cohort, schema: Schema, batch: Batch, incomplete: Sequence[int], n_inputs: int
) -> Array:
    """Return a mask, for each of the `incomplete` features, of the rows whose value may change.

    A feature's redrawn rows must be at least as many as the inputs, or the changes would show the
    space that those rows span. And in any category there must be `min_count` of them, or none.
    """
    cells = np.array([mask for _, mask in own_cells.categories(schema, batch)])
    least = np.full(len(cells), cohort.least)
    least[0] = max(cohort.least, n_inputs)
    redrawn = np.isnan(batch.values[incomplete])
    for _ in range(_MAX_PASSES):
        own = np.array([np.count_nonzero(cells[:, rows], axis=1) for rows in redrawn])
        small = cohort.small_cells(_CELLS_SUM, own, least)
        if not small.any():
            return redrawn
        for rows, is_few_here in zip(redrawn, small & (own < least), strict=True):
            rows &= ~cells[is_few_here].any(axis=0)
    return np.zeros_like(redrawn)


class _Completed(NamedTuple):
    """A site's rows with one chain's values filled in. Each chain holds only those values."""

    batch: Batch
    chains: Chains
    chain: int

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        return summarise(self.batch._replace(values=self.chains.completed(self.chain)))


def describe(
    cohort: Cohort, before: Prepared, fit: RegressionFit, times: int, account: Account
) -> None:
    """Add the values that were imputed, and each term's fraction of missing information."""
    fractions = fit.inference.missing_information.tolist()
    rows: list[list[str | float | None]] = [["term", "missing_information"]]
    for term in fit.terms.all:
        rows.append([term.name, None if term in fit.terms.dropped else fractions[term.input]])
    account.tables[FILE] = to_csv(rows)

    features = before.schema.features
    missing = {
        features[i].name: n for i, n in missing_counts(before.schema, before.summary).items()
    }
    if not missing:
        account.notes.append("No value was missing, so none was imputed.")
        return
    counts = [
        f"{quoted(name)} ({small_counts.format_count(n, cohort.least)})"
        for name, n in missing.items()
    ]
    account.methods.append(f"imputed {times} times")
    account.notes.append(
        f"Missing values of {listed(counts, len(counts))} were imputed {times} times, from the "
        "other features and the outcome, as if missing at random. The fits are pooled by Rubin's "
        "rules."
    )
    often = {name for name, rows in missing.items() if rows > _OFTEN_MISSING * fit.family.rows}
    expansion = fit.terms.expansion
    weakened = [name for name in expansion.knots if name in often]
    weakened += [":".join(pair) for pair in expansion.interactions if often.issuperset(pair)]
    if weakened:
        account.warnings.append(
            f"many values behind {quoted_list(weakened)} were imputed as if there were no curve or "
            "interaction, which weakens it: compare the fit of the complete rows"
        )
    needed = math.ceil(100 * max(fractions[term.input] for term in fit.terms.estimated))
    if times < needed / 2:
        account.warnings.append(
            f"{needed}% of the information on some term is missing, so another run could give "
            f"clearly different figures: for a paper, set `imputations: {needed}`"
        )
