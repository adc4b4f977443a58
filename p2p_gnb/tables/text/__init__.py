"""Delimited text: its encoding, its dialect and its rows."""
