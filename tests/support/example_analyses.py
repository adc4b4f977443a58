"""An analysis from outside the package, as docs/development.md has it, and some that misbehave.

From tests/: python -m support.example_analyses COMMAND...
That is `p2p-gnb COMMAND...` with them registered.
"""

import re
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from p2p_gnb import cli
from p2p_gnb.analyses import kinds
from p2p_gnb.config.schema import Column
from p2p_gnb.stats.release import Query, Within
from p2p_gnb.stats.tally import Part, Tally

_PAGE = Path(__file__).parents[2] / "docs/development.md"
exec(re.search(r"```py\n(.*?)```", _PAGE.read_text(), re.DOTALL)[1])
Above, CountAbove = globals()["Above"], globals()["CountAbove"]


class Wider(CountAbove):
    def tally(self, rows):
        return Tally(above=Part(np.tile(super().tally(rows)["above"], 2)))


class Fussy(CountAbove):
    """Fails at a site with a value of exactly 99."""

    def tally(self, rows):
        if rows.reduce(lambda batch: (batch.values == 99).sum()):
            raise ZeroDivisionError("99 is too much")
        return super().tally(rows)


class Floating(CountAbove):
    def of_batch(self, batch):
        return super().of_batch(batch) / 2


class Unbounded(CountAbove):
    def sensitivity(self):
        return None


@dataclass(frozen=True)
class Rogue(Above):
    kind = "rogue"

    act: str = ""

    @classmethod
    def parse(cls, fields, schema):
        return cls(schema, act=fields["act"].text())

    def run(self, cohort):
        statistic = CountAbove(self.limit, (*self.schema.numeric,))
        acts = {
            "undeclared": lambda: cohort.total("secrets", statistic),
            "twice": lambda: cohort.total("counts", statistic),
            "wider": lambda: cohort.total("counts", Wider(**vars(statistic))),
            "fussy": lambda: cohort.total("counts", Fussy(**vars(statistic))),
            "unbounded": lambda: cohort.total("counts", Unbounded(**vars(statistic))),
            "floats": lambda: cohort.total("counts", Floating(**vars(statistic))),
            "agree": lambda: cohort.agree(1, lambda: np.ones(1)),
            "bins": lambda: cohort.merged_bins("counts", [np.ones(1, int)]),
        }
        if self.act == "mute":
            result = super().run(cohort)
            result.sections = lambda: 1 / 0
            return result
        acts[self.act]()
        return super().run(cohort)


@dataclass(frozen=True)
class Paired(Above):
    """Declares every pair of its features, as a model with interactions would."""

    kind = "paired"

    def queries(self):
        features = self.schema.features
        return [Query(features, Within.CATEGORIES, pairs=tuple(combinations(features, 2)))]


@dataclass(frozen=True)
class Weighted(Above):
    """Reads the unlisted columns `w` and `ward` as its weights and groups."""

    kind = "weighted"

    @classmethod
    def parse(cls, fields, schema):
        return cls(schema._replace(weights=Column("w"), groups=Column("ward", any_text=True)))

    def queries(self):
        return [Query((*self.schema.features, self.schema.weights), Within.CATEGORIES)]


kinds.KINDS |= {"above": f"{__name__}:Above", "rogue": f"{__name__}:Rogue"}

if __name__ == "__main__":
    cli.main()
