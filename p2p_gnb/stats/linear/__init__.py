"""A linear model's inputs, what it minimises, and the ways of doing so."""
