"""Statistics, models and metrics. NumPy only: no network and no files.

What every member must write identically comes from integer totals by + - * / and square roots in
a fixed order. `log`, `exp` and BLAS differ between CPUs, so they serve only a site's own part.
"""
