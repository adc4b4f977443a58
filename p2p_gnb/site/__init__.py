"""One peer's run. `node` is the place to start reading, and `gate` the only way out of a site."""
