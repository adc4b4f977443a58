"""A model with an intercept for each group can tell the groups apart by their numbers of rows."""

import numpy as np
import pandas as pd
from support.method_data import GUARDED, SEX, Study, patients

from p2p_gnb.batch import Batch
from p2p_gnb.node.cells import GroupCells

SCHEMA = {"label": "ill", "classes": [0, 1], "features": ["age", SEX, "drug"], "outcomes": ["stay"]}
LINEAR = {"kind": "regression", "outcome": "stay"}


def left_out(study):
    """Return the small cell of each row that any site left out."""
    files = sorted(study.folder.glob("*/local-left-out.csv"))
    return [cell for file in files for cell in pd.read_csv(file).small_cell]


def test_a_site_of_two_people_gets_no_intercept_of_its_own():
    frame = pd.concat([patients(), patients(120, 1).head(2).assign(site=3)])
    study = Study(frame, {"a": LINEAR | {"fixed": "site"}}, SCHEMA, privacy=GUARDED)
    assert not study.errors
    assert left_out(study) == ["the sites with 2 rows"] * 2


def visits(most):
    """Everyone has two rows, but for one person who has `most`."""
    frame = patients()
    frame["person"] = frame.index // 6 * 3 + frame.site
    frame.loc[(frame.site == 0) & (frame.index < 3 * most), "person"] = 0
    return frame


def test_someone_who_alone_has_four_rows_is_left_out():
    entries = {"a": LINEAR | {"random": "person"}}
    study = Study(visits(4), entries, SCHEMA | {"id": "person"}, privacy=GUARDED)
    assert not study.errors
    assert left_out(study) == ['the groups of "person" with 4 rows'] * 4


def test_if_that_costs_too_many_rows_the_model_runs_without_random_as_the_hint_says():
    entries = {"a": LINEAR | {"random": "person"}, "without": LINEAR}
    study = Study(visits(12), entries, SCHEMA | {"id": "person"}, privacy=GUARDED)
    assert '[the groups of "person" with 12 rows]' in study.refusal("a")
    assert "remove this analysis's `random`" in study.refusal("a")
    assert list(study.errors) == ["a"]
    assert not left_out(study)


class TwoBatches:
    """Group 7 has three people, and group 8 has two with three rows. Both span the batches."""

    def reduce(self, summarise):
        groups, people = np.array([7.0, 8, 8, 7, 7, 8, 9]), np.array([1, 2, 2, 3, 4, 5, 6])
        rows = Batch(np.empty((0, 7)), np.zeros(7, int), people, np.arange(7), groups=groups)
        return summarise(rows.part(slice(4))) + summarise(rows.part(slice(4, None)))


def test_a_group_is_measured_over_all_batches_and_in_people():
    cells = GroupCells(None, min_count=3, size=4)
    found = cells.small_groups(TwoBatches())
    assert found.places.tolist() == [1, 2, 5, 6]
    assert cells.people(found).tolist() == [1, 0, 2, 0]
