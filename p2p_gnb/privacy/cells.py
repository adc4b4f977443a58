"""The cells of a set of rows: the groups of people that totals of its columns can set apart.

They are each class; each class's known values of a number; each category, with gaps as one more;
and, for a number that is a code such as 0 or 1, the rows that lack its usual value. Any sum that
multiplies two columns, as a Hessian does, gives the whole records of the people in a cell.
"""

from collections.abc import Iterator

import numpy as np

from p2p_gnb.batch import Array, Batch, Ints
from p2p_gnb.federation.schema import CODES, Column, Schema, explained
from p2p_gnb.stats.tally import Part, Tally
from p2p_gnb.text import quoted


def count(schema: Schema, batch: Batch) -> Tally:
    """`known` is (classes, numbers), `coded` (CODES, numbers), and `categories` is flat."""
    labels, numeric = np.maximum(batch.labels, 0), schema.numeric
    numbers = batch.values if len(numeric) == len(batch.values) else batch.values[numeric]
    rows = np.bincount(labels, minlength=schema.strata)
    known, gaps = np.repeat(rows[:, None], len(numeric), axis=1), np.isnan(numbers)
    for place in np.flatnonzero(gaps.any(axis=1)).tolist():
        known[:, place] -= np.bincount(labels[gaps[place]], minlength=len(rows))
    categories = [np.zeros(0, np.int64)]
    for place in schema.categorical:
        gap = len(schema.features[place].categories)
        codes = np.nan_to_num(batch.values[place], nan=gap).astype(np.intp)
        categories.append(np.bincount(codes, minlength=gap + 1))
    return Tally(
        rows=Part(rows),
        known=Part(known),
        coded=Part(np.array([_marked(numbers == code) for code in CODES])),
        categories=Part(np.concatenate(categories)),
    )


def _marked(marks: Array) -> Ints:
    """Count each row's marks. Most rows have none, which is far quicker to find."""
    counts, some = np.zeros(len(marks), np.int64), marks.any(axis=1)
    counts[some] = marks[some].view(np.uint8).sum(axis=1, dtype=np.uint32)
    return counts


def people(counts: Tally) -> Tally:
    """Return the people in each cell, from counts with a leading axis of folds.

    `unusual` are the known values other than each code. `gaps` counts only in a column of codes.
    """
    known, coded = counts["known"].sum(axis=1), counts["coded"]
    gaps = counts["rows"].sum(axis=1, keepdims=True) - known
    return Tally(
        **counts.only(["rows", "known", "categories"]).parts,
        unusual=Part(known[:, None] - coded),
        gaps=Part(gaps * (known == coded.sum(axis=1))),
    )


def categories(schema: Schema) -> Iterator[tuple[int, slice]]:
    """Yield each categorical feature's place, and where its cells are. The last is its gaps."""
    start = 0
    for place in schema.categorical:
        end = start + len(schema.features[place].categories) + 1
        yield place, slice(start, end)
        start = end


def constant(schema: Schema, counts: Tally) -> list[Column]:
    """The features in which counts, over all folds, show that no two rows differ."""
    same = (counts["coded"] == counts["known"].sum(axis=0)).any(axis=0)
    places = [place for place, is_same in zip(schema.numeric, same, strict=True) if is_same]
    places += [i for i, at in categories(schema) if np.count_nonzero(counts["categories"][at]) < 2]
    return [schema.features[place] for place in places]


def changed(schema: Schema, before: Tally, after: Tally) -> set[Column]:
    """The features whose counts differ."""
    differ = (after - before).map(lambda counts: (counts != 0).any(axis=(*range(counts.ndim - 1),)))
    places = [*np.compress(differ["known"] | differ["coded"], schema.numeric)]
    places += [place for place, at in categories(schema) if differ["categories"][at].any()]
    return {schema.features[place] for place in places}


def name_classes(schema: Schema, marked: Array) -> list[str]:
    """`marked` is (folds, classes)."""
    classes = _classes(schema)
    return [
        f"{classes[label]} in fold {fold + 1}" if len(marked) > 1 else classes[label]
        for fold, label in np.argwhere(marked)
    ]


def name_others(schema: Schema, marked: Tally) -> Iterator[tuple[str, str]]:
    """Yield the feature and the name of each marked cell but those of a marked class."""
    classes, numbers = _classes(schema), [schema.features[i].name for i in schema.numeric]
    known = marked["known"] & ~marked["rows"][..., None]
    for label, place in np.argwhere(known.any(axis=0)):
        yield numbers[place], f"{quoted(numbers[place])} in {classes[label]}"
    named = (marked["known"] | marked["rows"][..., None]).any(axis=1, keepdims=True)
    for code, place in np.argwhere((marked["unusual"] & ~named).any(axis=0)):
        yield numbers[place], f"{quoted(numbers[place])} other than {CODES[code]:g}"
    for place, cells in categories(schema):
        feature = schema.features[place]
        names = [*(f"category {quoted(c.name)}" for c in feature.categories), "the gaps"]
        for cell in np.flatnonzero(marked["categories"][:, cells].any(axis=0)):
            yield feature.name, f"{names[cell]} of {quoted(feature.name)}"


def _classes(schema: Schema) -> list[str]:
    word = "class" if explained(schema.label) else "group"
    return [f"{word} {quoted(name)}" for name in schema.class_names] or ["the table"]
