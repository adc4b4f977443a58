"""Was joining worth it? The federated model against this site's own, in words. None is sent."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from p2p_gnb.evaluation.metrics import Metrics
from p2p_gnb.evaluation.paired import Difference
from p2p_gnb.sections import Lines, Medium, Section, Table, decimal, figure, span
from p2p_gnb.text import counted, listed

_SECTION = Section("comparison", "Was joining worth it?", "", local=True)
IMPOSSIBLE = _SECTION._replace(
    lead="A site needs both training and test rows of its own to tell.", medium=Medium.BOTH
)
_REPEATS = " People have several rows, so the differences have no intervals."
_WORDS = {1: "better", 0: "cannot tell", -1: "worse"}


class Measure(NamedTuple):
    """`name` is its title within a sentence. `better` is 1 if a higher figure is, or else -1."""

    title: str
    name: str
    together: float | None
    alone: float | None
    difference: Difference
    better: int = -1

    @property
    def sign(self) -> int:
        """1 if together is surely better, and -1 if it is surely worse."""
        return self.better * self.difference.sign


class Gain(NamedTuple):
    """`alone` are the metrics of the site's own model, and `guide` says which way is better.

    The page has `more` figures, together and alone, and the terminal more `lines`.
    """

    alone: Metrics
    measures: Sequence[Measure]
    guide: str
    more: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
    shown: Callable[[float | None], str] | None = None

    def without_intervals(self) -> "Gain":
        measures = [
            measure._replace(difference=Difference(measure.difference.value, None))
            for measure in self.measures
        ]
        return self._replace(measures=measures)

    def by(self, sign: int) -> list[str]:
        return [measure.name for measure in self.measures if measure.sign == sign]


def _verdict(found: Gain) -> str:
    better, worse = listed(found.by(1)), listed(found.by(-1))
    rows = f"this site's {counted(found.alone['rows'], 'test row')}"
    own = "the one that the site would have trained alone"
    if not (better or worse):
        return f"From {rows}, we cannot tell whether the federated model is better than {own}."
    if better and worse:
        answer, how = "In part", f"a better {better} but a worse {worse}"
    else:
        answer, how = ("Yes", f"a better {better}") if better else ("No", f"a worse {worse}")
    unsure = "".join(f" By its {name}, we cannot tell." for name in found.by(0))
    return f"{answer}. On {rows}, the federated model has {how} than {own}.{unsure}"


def _signed(value: float) -> str:
    if abs(value) >= 1e4:
        return f"{value:+.4g}"
    return f"{value:+.3f}" if abs(value) >= 0.001 or not value else f"{value:+.1g}"


def sections(found: Gain, has_repeats: bool) -> Iterator[Section]:
    rows, lines, drawn, printed = [], [], found.shown or decimal, found.shown or figure
    for measure in found.measures:
        title, _, together, alone, (value, interval), _ = measure
        gain, ends = "–" if value is None else _signed(value), span(interval, _signed)
        rows.append([title, drawn(together), drawn(alone), gain, ends, _WORDS[measure.sign]])
        how = f"difference {gain}, 95% interval {ends}" if ends else "too few rows for an interval"
        if has_repeats:
            how = f"difference {gain}"
        lines.append(f"{title} {printed(together)} together, {printed(alone)} alone ({how})")
    rows += [[*row, "", "", ""] for row in found.more]
    header = ["", "Together", "Alone", "Difference", "95% interval", "Together is"]
    note = f"{found.guide} An interval that covers 0 may be chance."
    verdict = _verdict(found) + (_REPEATS if has_repeats else "")
    yield _SECTION._replace(lead=verdict, content=[Table(header, rows), note])
    told, content = f"{_SECTION.title} {verdict}", [Lines([*lines, *found.lines])]
    yield Section("own-figures", "", told, content, Medium.TERMINAL, local=True)


def in_a_word(found: Gain) -> str:
    """For a table of all the peers of a rehearsal."""
    better, worse = found.by(1), found.by(-1)
    verdict = "mixed" if better and worse else _WORDS[bool(better) - bool(worse)]
    return f"{verdict} {sure[0]}" if len(sure := better + worse) == 1 else verdict
