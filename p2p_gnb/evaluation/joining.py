"""Was joining worth it? The federated model against this site's own, in words. None is sent."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from p2p_gnb.evaluation.figures import Figure
from p2p_gnb.evaluation.metrics import Metrics, normal_interval
from p2p_gnb.sections import Lines, Medium, Section, Table, figure, span
from p2p_gnb.stats.statistic import Statistic
from p2p_gnb.stats.tally import Tally
from p2p_gnb.text import counted, listed

LEAST_ROWS = 10  # with fewer, a normal interval would be far too sure

Totaller = Callable[[Sequence[Statistic[Tally]]], Tally]
"""Adds up each fold's statistic over its rows at this site."""

_SECTION = Section("comparison", "Was joining worth it?", "", local=True)
IMPOSSIBLE = _SECTION._replace(
    lead="A site needs both training and test rows of its own to tell.", medium=Medium.BOTH
)
_WORDS = {1: "better", 0: "cannot tell", -1: "worse"}


class Difference(NamedTuple):
    """The first predictor's figure less the second's, with its 95% interval."""

    value: float | None
    interval: list[float] | None

    @classmethod
    def of_means(cls, mean: float, variance: float, rows: int) -> "Difference":
        """`mean` and `variance` are those of each row's difference."""
        if rows < LEAST_ROWS:
            return cls(mean, None)
        return cls(mean, normal_interval(mean, math.sqrt(variance / (rows - 1))))


class Gain(NamedTuple):
    """Some figures `together` and `alone`, of which some have `differences`, by their keys."""

    metrics_alone: Metrics
    together: Sequence[Figure]
    alone: Sequence[Figure]
    differences: Mapping[str, Difference]

    def sign(self, of: Figure) -> int:
        """Return 1 if together is surely better, and -1 if it is surely worse."""
        low, high = self.differences[of.key].interval or (0, 0)
        return of.better * ((low > 0) - (high < 0))

    def by(self, sign: int) -> list[str]:
        tested = [each for each in self.together if each.key in self.differences]
        return [each.name for each in tested if self.sign(each) == sign]

    def in_a_word(self) -> str:
        """For a table of all the peers of a rehearsal."""
        better, worse = self.by(1), self.by(-1)
        verdict = "mixed" if better and worse else _WORDS[bool(better) - bool(worse)]
        return f"{verdict} {sure[0]}" if len(sure := better + worse) == 1 else verdict

    def _verdict(self) -> str:
        better, worse = listed(self.by(1)), listed(self.by(-1))
        rows = f"this site's {counted(self.metrics_alone['rows'], 'test row')}"
        own = "the one that the site would have trained alone"
        if not (better or worse):
            return f"From {rows}, we cannot tell whether the federated model is better than {own}."
        if better and worse:
            answer, how = "In part", f"a better {better} but a worse {worse}"
        else:
            answer, how = ("Yes", f"a better {better}") if better else ("No", f"a worse {worse}")
        unsure = "".join(f" By its {name}, we cannot tell." for name in self.by(0))
        return f"{answer}. On {rows}, the federated model has {how} than {own}.{unsure}"

    def sections(self, has_repeats: bool) -> Iterator[Section]:
        rows, lines, verdict = [], [], self._verdict()
        for together, alone in zip(self.together, self.alone, strict=True):
            line = f"{together.title} {together.text(figure)} together, {alone.text(figure)} alone"
            cells = ["", "", ""]
            if found := self.differences.get(together.key):
                gain, ends = _signed(found.value), span(found.interval, _signed)
                cells = [gain, ends, _WORDS[self.sign(together)]]
                line += f" (difference {gain}{f', 95% interval {ends}' if ends else ''})"
            rows.append([together.title, together.text(), alone.text(), *cells])
            lines.append(line)
        if has_repeats:
            verdict += " People have several rows, so the differences have no intervals."
        table = Table(["", "Together", "Alone", "Difference", "95% interval", "Together is"], rows)
        note = f"An interval needs {LEAST_ROWS} test rows, and one that covers 0 may be chance."
        yield _SECTION._replace(lead=verdict, content=[table, note])
        told = f"{_SECTION.title} {verdict}"
        yield Section("own-figures", "", told, [Lines(lines)], Medium.TERMINAL, local=True)


def _signed(value: float | None) -> str:
    if value is None:
        return "–"
    if abs(value) >= 1e4:
        return f"{value:+.4g}"
    return f"{value:+.3f}" if abs(value) >= 0.001 or not value else f"{value:+.1g}"
