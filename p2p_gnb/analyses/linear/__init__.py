"""The engine shared by the unpenalised regressions: linear, logistic, Poisson and Cox.

A `Family` supplies a likelihood. Fitting it, checking the fit, the standard errors and the table of
effects are written once, here. `analysis.py` has the steps in order, and `keys.py` reads what is
asked for. `model.py` has the terms and the fitted model, `fitting.py` one fit, `checks.py` and
`inference.py` its checks and its standard errors, and `table.py` its report.

Each method is a file of its own. `imputation.py` and `propensity.py` change the rows that are
fitted. `site_intercepts.py`, `random_intercepts.py` and `firth.py` are each a `Method` of fitting
them. `meta.py` repeats the fit at each site.
"""
