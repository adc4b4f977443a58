"""A model's predictions for a table, streamed as CSV that is safe to open in a spreadsheet."""

from collections.abc import Sequence
from typing import IO

import numpy as np

from p2p_gnb.batch import NO_LABEL, Batch
from p2p_gnb.csv_text import cell, lines
from p2p_gnb.errors import InputError
from p2p_gnb.evaluation.counts import Scores
from p2p_gnb.evaluation.drift import drifts
from p2p_gnb.evaluation.metrics import Metrics, of_folds
from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Schema
from p2p_gnb.stats import likeness
from p2p_gnb.stats.losses import log_probabilities
from p2p_gnb.stats.moments import Moments
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.text import quoted


def write(model: Predictor, table: SourceTable, keep: Sequence[str], out: IO[bytes]) -> Metrics:
    """Write a row for each input row, and return the metrics of those that have a label.

    Warn if the table is far from the model's training rows.
    """
    names = model.schema.class_names
    header = [*keep, "prediction", *(f"p_{name}" for name in names)]
    if repeated := [name for name in keep if header.count(name) > 1]:
        raise InputError(
            f"the output would have two columns named {quoted(repeated[0])}",
            "rename that column, or do not --keep it",
        )
    pending = lines([map(cell, header)])  # held back until the table has been opened
    classes = np.array([cell(name) for name in names], object)
    statistic = Scores(model)
    total = statistic.tally(Batch.empty(model.schema))
    moments = Moments(Schema(None, model.schema.features))
    summed = moments.tally(Batch.empty(model.schema))
    for batch, kept in table.batches_with(keep):
        scores = model.scores(batch.values)
        columns = [coded._replace(cells=[*map(cell, coded.cells)]).texts() for coded in kept]
        columns += [
            classes[model.decide(scores)].tolist(),
            *np.exp(log_probabilities(scores)).tolist(),
        ]
        out.write(pending + lines(zip(*columns, strict=True)))
        pending = b""
        summed += moments.tally(batch._replace(labels=np.zeros(batch.rows, np.int64)))
        if (labelled := batch.labels != NO_LABEL).any():
            total += statistic.of(scores[:, labelled], batch.labels[labelled])
    out.write(pending)
    likeness.warn_of(Topic.MODEL, drifts(model, moments.read(summed, 0)))
    return of_folds(model, [total], [statistic.prior])
