"""Two analyses with one interaction differ by the record of anyone alone in a pair between them."""

import pandas as pd
import pytest
from support.method_data import GUARDED, SEX, Study, patients

SCHEMA = {"label": "ill", "classes": [0, 1], "features": ["age", SEX, "drug"], "outcomes": ["stay"]}
LINEAR = {"kind": "regression", "outcome": "stay"}


@pytest.mark.parametrize("subgroups", [["age < 65"], ["age < 55", "age >= 55 and age < 65"]])
def test_the_one_untreated_man_whom_no_subgroup_has_is_left_out(subgroups):
    frame = patients(600)
    men = frame.index[(frame.age >= 65) & (frame.sex == "m") & (frame.drug == 0)]
    entries = {"all": LINEAR | {"interactions": [["sex", "drug"]]}}
    for number, where in enumerate(subgroups):
        entries[f"part {number}"] = LINEAR | {"interactions": [["drug", "sex"]], "where": where}
    study = Study(frame.drop(men[1:]), entries, SCHEMA, privacy=GUARDED)
    assert not study.errors
    (file,) = study.folder.glob("*/local-left-out.csv")
    (cell,) = pd.read_csv(file).small_cell
    assert cell.startswith('"drug" other than 1 and "sex" = "m" among the rows')
