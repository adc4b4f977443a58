"""A model's predictions for a table, streamed as CSV that is safe to open in a spreadsheet."""

import re
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from p2p_gnb.batch import NO_LABEL, Batch
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.counts import Scores
from p2p_gnb.evaluation.metrics import Metrics, of_folds
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.stats.losses import log_probabilities
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.text import quoted

_NUMBER = re.compile(r"[+-][0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?")
# Whatever some program takes for the end of a cell or of a line.
_NEEDS_QUOTES = re.compile(r'[",;\x00-\x1f\x85\u2028\u2029]')


def inert(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    runs = text[:1] in ("\t", "\r") or text.lstrip()[:1] in (*"=+-@＝＋－＠",)
    return f"'{text}" if runs and not _NUMBER.fullmatch(text.strip()) else text


def write(model: Predictor, table: SourceTable, keep: Sequence[str], out: IO[bytes]) -> Metrics:
    """Write a row for each input row, and return the metrics of those that have a label."""
    names = model.schema.class_names
    header = [*keep, "prediction", *(f"p_{name}" for name in names)]
    if repeated := [name for name in keep if header.count(name) > 1]:
        raise InputError(
            f"the output would have two columns named {quoted(repeated[0])}",
            "rename that column, or do not --keep it",
        )
    pending = _csv([map(_cell, header)])  # held back until the table has been opened
    classes = np.array([_cell(name) for name in names], object)
    statistic = Scores(model)
    total = statistic.tally(Batch.empty(model.schema))
    for batch, kept in table.batches_with(keep):
        scores = model.scores(batch.values)
        columns = [coded._replace(cells=[*map(_cell, coded.cells)]).texts() for coded in kept]
        columns += [
            classes[model.decide(scores)].tolist(),
            *np.exp(log_probabilities(scores)).tolist(),
        ]
        out.write(pending + _csv(zip(*columns, strict=True)))
        pending = b""
        if (labelled := batch.labels != NO_LABEL).any():
            total += statistic.of(scores[:, labelled], batch.labels[labelled])
    out.write(pending)
    return of_folds(model, [total], [statistic.prior])


def _cell(text: str) -> str:
    """The csv module would leave a carriage return bare, and so start a row with what follows."""
    text = inert(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _csv(rows: Iterable[Iterable[Any]]) -> bytes:
    return "".join(",".join(map(str, row)) + "\n" for row in rows).encode()
