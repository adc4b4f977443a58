"""The default trees on published tables, against XGBoost and scikit-learn on the pooled rows."""

from functools import cache

import pandas as pd
import pytest
import xgboost
from groves import grown
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from support import DATA, needs_data

DEFAULTS = {"trees": 100}


def adult():
    options = {"header": None, "skipinitialspace": True, "na_values": "?", "comment": "|"}
    train, test = (pd.read_csv(DATA / f"adult/adult.{p}", **options) for p in ("data", "test"))
    rows = pd.concat([train, test], ignore_index=True).add_prefix("c")
    y = rows.pop("c14").str.startswith(">").to_numpy(int)
    x = rows.astype({name: "category" for name in rows if rows[name].dtype.kind not in "if"})
    return train_test_split(x, y, train_size=len(train), shuffle=False)


def credit():
    x = pd.read_csv(DATA / "credit/credit.csv.gz").drop(columns="ID")
    y = x.pop(x.columns[-1]).to_numpy()
    return train_test_split(x, y, test_size=0.3, random_state=0)


@cache
def rivals(table):
    """XGBoost's AUC from all the rows, and from the best of three sites alone."""
    x, x_test, y, y_test = table()
    model = xgboost.XGBClassifier(
        max_depth=6, learning_rate=0.1, max_bin=64, enable_categorical=True, n_jobs=1
    )
    pooled, *alone = (
        roc_auc_score(y_test, model.fit(x[rows], y[rows]).predict_proba(x_test)[:, 1])
        for rows in (slice(None), *(slice(site, None, 3) for site in range(3)))
    )
    return pooled, max(alone)


@needs_data
@pytest.mark.parametrize("privacy", [{}, {"min_count": 10}])
@pytest.mark.parametrize("table", [adult, credit])
def test_the_auc_is_pooled_xgboosts_and_above_any_sites_alone(table, privacy):
    (x, x_test, y, y_test), (pooled, alone) = table(), rivals(table)
    model = grown(x, y, model=DEFAULTS, privacy=privacy)
    auc = roc_auc_score(y_test, model.predict_proba(x_test)[:, 1])
    print(f"AUC {auc:.4f}; XGBoost's {pooled:.4f} pooled, and {alone:.4f} alone")
    assert auc > max(pooled - 0.003, alone)
    if table is credit and privacy and auc >= pooled + 0.003:
        pytest.xfail(f"with joined bins the AUC is {auc - pooled:.4f} above XGBoost's")
    assert auc < pooled + 0.003


def test_digits():
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    theirs = HistGradientBoostingClassifier().fit(x, y).score(x_test, y_test)
    ours = grown(x, y, model=DEFAULTS).score(x_test, y_test)
    print(f"accuracy {ours:.4f}; scikit-learn's {theirs:.4f}")
    assert ours > 0.98 * theirs


@needs_data
def test_wine_quality_as_a_number():
    paths = sorted(DATA.glob("wine-quality/*.csv"))
    x = pd.concat([pd.read_csv(path, sep=";") for path in paths], ignore_index=True)
    y = x.pop("quality").to_numpy(float)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.3, random_state=0)
    ours, theirs = (
        root_mean_squared_error(y_test, model.predict(x_test))
        for model in (grown(x, y, model=DEFAULTS), HistGradientBoostingRegressor().fit(x, y))
    )
    print(f"RMSE {ours:.4f}; scikit-learn's {theirs:.4f}")
    assert ours < 1.02 * theirs
