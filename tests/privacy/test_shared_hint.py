"""With `site_totals: shared`, min_count holds within each site. A refusal offers the way out."""

import pandas as pd
from support.method_data import GUARDED, SHARED, Study, patients

SCHEMA = {"label": "ill", "classes": [0, 1], "features": ["age"]}
HINT = "remove `site_totals: shared`"


def test_a_study_refused_for_each_sites_own_cells_runs_without_shared_totals():
    frame = patients(120)
    frame = pd.concat([frame[frame.ill == 0], frame[frame.ill == 1].groupby("site").head(2)])
    entries = {"a": {"kind": "regression"}}
    assert HINT in Study(frame, entries, SCHEMA, privacy=SHARED).refusal("a")
    assert not Study(frame, entries, SCHEMA, privacy=GUARDED).errors
