"""The keys of `kind: trees`, their limits, and the sums that they call for."""

from dataclasses import dataclass
from typing import Any

from p2p_gnb.analyses.trees.model import outputs_of
from p2p_gnb.analyses.trees.tree import MAX_BINS, MAX_DEPTH
from p2p_gnb.federation.element import Fields
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.release import Release

LEVEL, LOSS = "level", "last loss"

MAX_TREES = 10_000
MAX_NODES = 2_000_000  # so that the model's file can be read back
MAX_CELLS = 8_000_000  # in one sum
MAX_ROWS = 250_000_000  # of all members, so that a cell's totals fit in two words

_SHOWS = (
    "In the trees' histograms many bins have one row, and show the members that person's outcome "
    "and, as finely as the bins do, their other values: set `privacy: {min_count: 10}` unless they "
    "may see each other's rows.",
    "In the trees' histograms, the rows in each bin are counted first, however few, which shows "
    "how values go together. Bins are then joined, so that no total of gradients covers too few, "
    "nor does a node's less its child's. Other pairs of totals can still differ by one person; and "
    "on a small or wide table, a member that knows people's features can solve for every outcome.",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    trees: int = 100
    depth: int = 6
    learning_rate: float = 0.1
    bins: int = 64
    min_leaf: int = 20
    l2: float = 1.0

    @property
    def nodes(self) -> int:
        """The most in a tree."""
        return (2 << self.depth) - 1

    def widest_level(self, schema: Schema) -> int:
        """The most cells in one sum: those of the smaller children on the last level but one."""
        bins = sum(1 + min(len(f.categories) or self.bins, MAX_BINS) for f in schema.features)
        return outputs_of(schema) * bins << max(0, self.depth - 2)

    def tree_releases(self, schema: Schema) -> list[Release]:
        reveals = (
            "in each node of each tree, how many rows are in each bin of each feature, and the "
            "totals of their gradients and Hessians"
        )
        size = 3 * self.widest_level(schema) + 1
        return [
            Release(LEVEL, (reveals,), size, self.trees * self.depth, shows=_SHOWS),
            Release(LOSS, ("the training loss after each tree",), 1),
        ]


def read(fields: Fields, schema: Schema) -> dict[str, Any]:
    """Return the keys that were given."""
    whole = {
        "trees": (1, MAX_TREES),
        "depth": (1, MAX_DEPTH),
        "bins": (2, MAX_BINS),
        "min_leaf": (1, MAX_ROWS),
    }
    real = {"learning_rate": (1e-6, 1), "l2": (0, 1e9)}
    given: dict[str, Any] = {k: fields[k].integer(*whole[k]) for k in whole if k in fields}
    given |= {key: fields[key].number(*real[key]) for key in real if key in fields}
    settings = Settings(**given)
    nodes = settings.trees * outputs_of(schema) * settings.nodes
    lists = max(len(f.categories) for f in schema.features) // MAX_BINS  # a split lists them
    counting = f", counting each {1 + lists} times for its many categories" * bool(lists)
    for count, what, limit, cure in (
        (nodes * (1 + lists), f"nodes{counting}", MAX_NODES, "lower `trees` or `depth`"),
        (settings.widest_level(schema), "bins in one level", MAX_CELLS, "lower `depth` or `bins`"),
    ):
        if count > limit:
            problem = f"these trees could have {count:,} {what}, and the limit is {limit:,}"
            raise fields["kind"].error(
                problem, f"{cure}, or use fewer classes, categories or features"
            )
    return given
