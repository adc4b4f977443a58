"""The troubles of an outcome that is a class, a number or a count."""

from p2p_gnb.analyses.linear.terms import Terms, varying
from p2p_gnb.analyses.linear.troubles import Trouble, categories, chief, complete_rows, named
from p2p_gnb.analyses.regression.families import Family
from p2p_gnb.batch import Floats
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import counted, quoted

_PENALISE = "`kind: logistic` still predicts, since it has a penalty"


def of_rows(terms: Terms, summary: Summary) -> None:
    """What no choice of terms could get round."""
    schema, count, rows = terms.schema, len(terms.used), complete_rows(summary)
    assert schema.label
    if summary.rows.sum() <= count:
        raise Trouble.of(
            "more terms than rows" if summary.rows.sum() < count else "as many terms as rows",
            f"{counted(count, 'term')}, with the intercept, and {rows} to fit them on",
            "list fewer `features`, above all those with many gaps or categories",
        )
    numbers = (column.name for column in schema.columns if not column.categories)
    steady = {name for name, varies in zip(numbers, varying(summary), strict=True) if not varies}
    has_rates = terms.exposure and terms.exposure not in steady and summary.overall_mean[-1]
    if not summary.rows.all() or (schema.label.name in steady and not has_rates):
        detail = f"{quoted(schema.label.name)} is the same in all {rows}"
        raise Trouble.of("a constant outcome", detail, "check its coding, `where` and `features`")


def of_categories(terms: Terms, summary: Summary) -> None:
    each = categories(terms.schema, summary)
    if one_sided := [name for _, name, rows in each if rows.any() and not rows.all()]:
        raise Trouble.of(
            "separation",
            f"all the rows with {named(one_sided)} have one outcome, so an odds ratio would be 0 "
            "or infinite",
            f"merge that category with another, or leave its feature out (in a draft, --ignore); "
            f"{_PENALISE}",
        )


def of_runaway(terms: Terms, family: Family, runaway: Floats) -> None:
    if runaway.any():
        raise Trouble.of(
            "separation",
            f"some rows' {family.outcome} is predicted perfectly by "
            f"{named(chief(terms, runaway, 0.05))}, so the estimates grow without end",
            "leave out or merge those terms, and look for a feature that follows from the outcome",
        )
