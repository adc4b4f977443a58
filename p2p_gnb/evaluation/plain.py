"""A yardstick for one number a row, which is judged by a few named figures."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import Any, ClassVar

from p2p_gnb.batch import Floats
from p2p_gnb.evaluation import sites
from p2p_gnb.evaluation.brief import no_metrics
from p2p_gnb.evaluation.metrics import FORMAT, Metrics
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.evaluation.sections import FOLDS, UNTESTED, sizes
from p2p_gnb.evaluation.yardstick import Yardstick
from p2p_gnb.sections import Card, Cards, Forest, Medium, Panel, Section, Table
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import counted


class Plain(Yardstick):
    takes_noise = False

    column: ClassVar[str]  # of `predict`
    about: ClassVar[str]  # how to read the figures
    statistic: ClassVar[Callable[..., Statistic[Tally]]]  # of a predictor

    def __init__(
        self, model: Predictor, folds: Sequence[Predictor] = (), sites: Sequence[str] = ()
    ) -> None:
        super().__init__(model, folds, sites)
        self.statistics = [*map(type(self).statistic, self.folds)]

    @abstractmethod
    def of_total(self, total: Tally) -> Metrics:
        """It has `rows`. An undefined figure is None."""

    @abstractmethod
    def cards(self, metrics: Metrics) -> Sequence[Card]:
        """The figures, as they are shown."""

    @abstractmethod
    def panels(self, each: Sequence[Metrics]) -> Sequence[Panel]:
        """For a plot of each site's metrics, and last those of all."""

    def metrics(self, totals: Sequence[Tally], guarantee: dict[str, float] | None) -> Metrics:
        each = [*map(self.of_total, totals)] if totals[1:] else None
        return {
            "format": FORMAT,
            **self.of_total(reduce(add, totals)),
            "folds": None if self.sites else each,
            "sites": dict(zip(self.sites, each, strict=True)) if self.sites and each else None,
        }

    def page(self, metrics: Metrics, training_rows: float | None) -> Iterator[Section]:
        content = Cards([*self.cards(metrics), *sizes(metrics, training_rows)])
        yield Section("headline", "", "", [content, self.about if metrics["rows"] else UNTESTED])
        if metrics["rows"] and metrics["sites"]:
            named, lead = sites.by_name(metrics), sites.basis(training_rows is not None)
            forest = Forest([name for name, _ in named], self.panels([each for _, each in named]))
            yield Section("sites", "Site by site", lead, [forest, self._table("Site", named)])
        if metrics["rows"] and metrics["folds"] and training_rows is not None:
            folds = [(str(number), each) for number, each in enumerate(metrics["folds"], 1)]
            yield FOLDS._replace(content=[self._table("Fold", folds)])

    def brief(self, metrics: Metrics, withheld: bool, trained: bool) -> Iterator[Section]:
        line = self._in_a_line(metrics) if metrics["rows"] else no_metrics(withheld)
        yield Section("errors", "", line, medium=Medium.TERMINAL)
        if metrics["rows"] and metrics["sites"]:
            table = self._table("Site", sites.by_name(metrics))
            yield Section("site-figures", "", sites.basis(trained), [table], Medium.TERMINAL)

    def own(self, metrics: Metrics, heading: Section) -> Iterable[Section]:
        if metrics["rows"]:
            yield heading._replace(content=[self._table("Site", [("This site", metrics)])])
            line = self._in_a_line(metrics, "this site's ")
            yield Section("own-figures", "", line, medium=Medium.TERMINAL, local=True)

    def figures(self, metrics: Metrics) -> dict[str, str]:
        return {"Test rows": f"{metrics['rows']:,}"} | {
            c.title: c.value for c in self.cards(metrics)
        }

    def main_figure(self, metrics: Metrics | None) -> str:
        return self.figures(metrics)[self.headline] if metrics else "–"

    def header(self) -> list[str]:
        return [self.column]

    def columns(self, scores: Floats) -> list[list[Any]]:
        return [scores[0].tolist()]

    def _in_a_line(self, metrics: Metrics, whose: str = "") -> str:
        figures = ", ".join(f"{card.title} {card.value}" for card in self.cards(metrics))
        return f"On {whose}{counted(metrics['rows'], 'test row')}: {figures}"

    def _table(self, heading: str, named: sites.Named) -> Table:
        titles = (card.title for card in self.cards(named[0][1]))
        rows = [[name, *self.figures(found).values()] for name, found in named]
        return Table([heading, "Rows", *titles], rows)
