"""Files, frames and databases as batches of checked rows.

A *source* opens as a `Grid` of cells under a header. `convert` checks its chunks against the
schema, which makes a `Table`. Every format goes through the same checks.
"""
