"""The engine behind every table of effects.

A `Family` supplies a likelihood. Fitting it, checking it, its errors and its table are written
here, once. `analysis.py` has the steps in order.
"""
