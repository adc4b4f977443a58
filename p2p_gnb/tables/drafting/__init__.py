"""Drafting a schema from what a table's columns hold."""
