"""A classifier's scores on test rows as summed counts, and the curves that come from those."""
