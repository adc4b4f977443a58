"""A site's own rows: read once, divided into folds, and chosen for each analysis."""
