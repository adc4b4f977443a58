"""Columns that are worked out from others, by a `formula` or by `--convert`."""
