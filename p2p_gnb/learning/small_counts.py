"""Totals over so few rows that they describe people: the mean of one patient is their record."""

import numpy as np

from p2p_gnb.errors import PrivacyError
from p2p_gnb.learning.tally import Tally
from p2p_gnb.schema import Schema
from p2p_gnb.text import listed, quoted

USUAL_LEAST = 3


def counts_of(statistics: Tally) -> Tally:
    return Tally(rows=statistics.parts["rows"], known=statistics.parts["known"])


def find(schema: Schema, folds: Tally, least: int) -> list[str]:
    """Name the classes, and the features within classes, that have some rows but too few."""
    rows, known = ((folds[part] > 0) & (folds[part] < least) for part in ("rows", "known"))
    classes, numeric = schema.class_names, schema.numeric

    def where(fold: int, label: int) -> str:
        return f"class {quoted(classes[label])}" + (f" in fold {fold + 1}" if len(rows) > 1 else "")

    cells = np.argwhere(known & ~rows[:, :, None])
    return [where(*cell) for cell in np.argwhere(rows)] + [
        f"{quoted(schema.features[numeric[i]].name)} in {where(fold, label)}"
        for fold, label, i in cells
    ]


def refuse(schema: Schema, folds: Tally, least: int) -> None:
    if small := find(schema, folds, least):
        raise PrivacyError(
            f"all sites together have fewer than {least} rows for {listed(small)}, "
            "so no means or variances were sent",
            "merge the class with another, drop the feature, use fewer folds, or bring in more "
            "rows; `privacy.min_count` sets the limit",
            # Which ones is a fact about the totals, and relays read this.
            "some class or feature has fewer rows than privacy.min_count",
        )


def caution(schema: Schema, folds: Tally) -> list[str]:
    small = find(schema, folds, USUAL_LEAST)
    text = (
        f"the totals describe just one or two people in {listed(small, 4)}: "
        f"set `privacy: {{min_count: {USUAL_LEAST}}}` to stop such runs"
    )
    return [text] if small else []
