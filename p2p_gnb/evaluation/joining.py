"""Was joining worth it? The federated model against this site's own, in words. None is sent."""

from collections.abc import Iterator

from p2p_gnb.evaluation import sites
from p2p_gnb.evaluation.metrics import Metrics, rare_class, right
from p2p_gnb.evaluation.paired import Comparison, Difference
from p2p_gnb.sections import Lines, Medium, Section, Table, decimal, figure, percent, span
from p2p_gnb.text import counted, listed, quoted

_SECTION = Section("comparison", "Was joining worth it?", "", local=True)
_OVERSURE = " This counts one person's rows as several people, so a difference may yet be chance."
_WORDS = {1: "better", 0: "cannot tell", -1: "worse"}


def _measures(found: Comparison) -> list[tuple[str, str, Difference, int]]:
    """Each one's title, key and difference, and 1 if together is surely better or -1 if worse."""
    return [
        ("ROC AUC", "roc_auc", found.roc_auc, found.roc_auc.sign),
        ("Log loss", "log_loss", found.log_loss, -found.log_loss.sign),
    ]


def _by(found: Comparison, wanted: int) -> list[str]:
    signs = (sign for *_, sign in _measures(found))
    return [name for name, sign in zip(("AUC", "log loss"), signs, strict=True) if sign == wanted]


def _verdict(found: Comparison) -> str:
    better, worse = listed(_by(found, 1)), listed(_by(found, -1))
    rows = f"this site's {counted(found.first['rows'], 'test row')}"
    own = "the one that the site would have trained alone"
    if not (better or worse):
        return f"From {rows}, we cannot tell whether the federated model is better than {own}."
    if better and worse:
        answer, how = "In part", f"a better {better} but a worse {worse}"
    else:
        answer, how = ("Yes", f"a better {better}") if better else ("No", f"a worse {worse}")
    unsure = "".join(f" By its {name}, we cannot tell." for name in _by(found, 0))
    return f"{answer}. On {rows}, the federated model has {how} than {own}.{unsure}"


def _signed(value: float) -> str:
    return f"{value:+.3f}" if abs(value) >= 0.001 or not value else f"{value:+.1g}"


def sections(found: Comparison | None, has_repeats: bool = False) -> Iterator[Section]:
    if found is None:
        yield _SECTION._replace(lead="A site needs both training and test rows of its own to tell.")
        return
    together, alone, rows, lines = found.first, found.second, [], []
    for title, key, (value, interval), sign in _measures(found):
        gain, ends = "–" if value is None else _signed(value), span(interval, _signed)
        rows.append([title, decimal(together[key]), decimal(alone[key]), gain, ends, _WORDS[sign]])
        how = f"difference {gain}, 95% interval {ends}" if ends else "too few rows for an interval"
        both = f"{figure(together[key])} together, {figure(alone[key])} alone"
        lines.append(f"{title} {both} ({how})")
    if rare := rare_class(together):
        shares = (percent(each["per_class"][rare]["recall"]) for each in (together, alone))
        rows.append([f"Recall of {quoted(rare)}", *shares, "", "", ""])
    else:
        rows.append(["Rows right", f"{right(together):,}", f"{right(alone):,}", "", "", ""])
        both = f"{figure(together['accuracy'])} together, {figure(alone['accuracy'])} alone"
        lines.append(f"Accuracy on this site's own test rows: {both}")
    header = ["", "Together", "Alone", "Difference", "95% interval", "Together is"]
    note = "A higher AUC is better, and a lower log loss. An interval that covers 0 may be chance."
    verdict = _verdict(found) + _OVERSURE * has_repeats
    yield _SECTION._replace(lead=verdict, content=[Table(header, rows), note])
    told = f"{_SECTION.title} {verdict}"
    yield Section("own-figures", "", told, [Lines(lines)], Medium.TERMINAL, local=True)


def held_out(own: Metrics) -> Iterator[Section]:
    """With `by_site`, a site is tested on all its rows, so it has none to train on alone."""
    if not own["rows"]:
        return sections(None)
    lead = (
        "With by_site there is no model of this site's own to compare with: use `folds` for that. "
        "This is how the other sites' model does here, without having seen any of these rows."
    )
    return sites.own(own, _SECTION._replace(lead=lead))


def figures(own: Metrics, found: Comparison | None) -> dict[str, str]:
    """For a table of all the peers of a rehearsal."""
    verdict = "-"
    if found:
        better, worse = _by(found, 1), _by(found, -1)
        verdict = "mixed" if better and worse else _WORDS[bool(better) - bool(worse)]
        if len(sure := better + worse) == 1:
            verdict += f" {sure[0]}"
    alone = found.second["roc_auc"] if found else None
    return {"AUC alone": figure(alone), "together": figure(own["roc_auc"]), "verdict": verdict}
