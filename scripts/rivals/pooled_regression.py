"""No-privacy reference: a regression on the pooled rows. Usage: pooled_regression.py FAMILY FILE...

It uses statsmodels' quickest class for each family, which is not `GLM`.
"""

import json
import sys

import numpy as np
import pandas as pd
from statsmodels.discrete.discrete_model import Logit, Poisson
from statsmodels.regression.linear_model import OLS


def main(family: str, *paths: str) -> None:
    table = pd.concat(map(pd.read_csv, paths)).dropna()
    y = table.pop("label").to_numpy(float)
    x = np.column_stack([np.ones(len(y)), table])
    if family == "gaussian":
        found = OLS(y, x).fit()
    else:
        found = {"binomial": Logit, "poisson": Poisson}[family](y, x).fit(disp=0)
    print(json.dumps([found.params.tolist(), found.bse.tolist()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
