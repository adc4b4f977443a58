"""One fit, from the pooled moments to the last tree."""

from contextlib import closing

import numpy as np

from p2p_gnb.analyses import pooled
from p2p_gnb.analyses.contract import Cohort
from p2p_gnb.analyses.rounds import UNFINISHED
from p2p_gnb.analyses.trees import edges, losses
from p2p_gnb.analyses.trees.bins import Bins, OfCategories, OfNumber
from p2p_gnb.analyses.trees.edges import Spread
from p2p_gnb.analyses.trees.growing import Grower
from p2p_gnb.analyses.trees.kernels import scoring
from p2p_gnb.analyses.trees.levels import LastLoss
from p2p_gnb.analyses.trees.model import FINISHED, Training, TreesModel, outputs_of
from p2p_gnb.analyses.trees.settings import LEVEL, LOSS, MAX_ROWS, Settings
from p2p_gnb.analyses.trees.shards import Shards
from p2p_gnb.analyses.trees.tree import Tree
from p2p_gnb.errors import FederationError, RunLost
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import counted

_TOLD = 10  # lines of progress, for a log or a screen that has no bar


def fit(
    cohort: Cohort, schema: Schema, summary: Summary, settings: Settings
) -> tuple[TreesModel, RunLost | None]:
    """If the run is lost on the way, the model has the rounds that were whole."""
    if (people := summary.rows.sum()) > MAX_ROWS:
        problem = f"there are {people:,.0f} training rows, and the limit for trees is {MAX_ROWS:,}"
        raise FederationError(problem, "use fewer, with `where` or a larger holdout")
    spreads = [Spread.rounded(*sample) for sample in summary.samples()]
    if schema.has_numeric_label:
        loss = losses.squared(spreads.pop())
    else:
        loss = losses.logarithmic(summary.rows)
    rounds, lost = settings.trees * bool(len(loss.outputs)), None
    trees, totals = list[Tree](), list[int]()
    try:
        bins = _bins(cohort, schema, summary, spreads, settings.bins)
        own = int(cohort.alone().total(pooled.NAME, pooled.moments_of(schema)).rows.sum())
        nodes = settings.nodes * len(loss.outputs)
        with closing(Shards(cohort.rows(LEVEL), own, bins, loss, nodes, cohort.cores)) as rows:
            grower = Grower(cohort, rows, bins, loss, settings)
            for done in range(1, rounds + 1):
                grown, before = grower.grow()
                trees, totals = trees + grown, [*totals, before]
                if done * _TOLD // rounds > (done - 1) * _TOLD // rounds:
                    cohort.tell(Topic.ROUND, f"tree {done} of {rounds}")
                cohort.progress("growing trees", done / rounds)
            totals += [cohort.total(LOSS, LastLoss(rows.plant()))] if rounds else []
    except RunLost as error:
        if not trees:
            raise
        lost = error
    _, mean, sd = np.array(spreads).reshape(-1, 3).T
    history = [loss.mean(total, people) for total in totals], UNFINISHED if lost else FINISHED
    training, base = Training(summary.rows, mean, sd, *history), loss.base(outputs_of(schema))
    cohort.tell(Topic.MODEL, f"grew {counted(len(trees), 'tree')}")
    return TreesModel(schema, base, trees, training, scoring.walk), lost


def _bins(
    cohort: Cohort, schema: Schema, summary: Summary, spreads: list[Spread], most: int
) -> Bins:
    found = edges.find(cohort, dict(zip(schema.numeric, spreads, strict=True)), most)
    people = dict(zip(schema.categorical, summary.categories, strict=True))
    return Bins(
        [
            OfNumber(found[place])
            if place in found
            else OfCategories.by_frequency(people[place].sum(axis=0))
            for place in range(len(schema.features))
        ]
    )
