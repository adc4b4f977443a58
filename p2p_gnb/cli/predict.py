"""`p2p-gnb predict`."""

import os
from pathlib import Path
from typing import Any

import click

from p2p_gnb import files
from p2p_gnb.cli import terminal
from p2p_gnb.cli.options import PATH, read_options
from p2p_gnb.evaluation.predictor import read_threshold
from p2p_gnb.federation.element import Element
from p2p_gnb.report import text
from p2p_gnb.results import model_file, predictions
from p2p_gnb.results.earlier import RESERVED_NAMES
from p2p_gnb.results.folder import is_signed
from p2p_gnb.tables import sources
from p2p_gnb.tables.grid import ReadOptions
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.text import quoted


@click.command("predict")
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.argument("table")
@click.option("--out", type=PATH, metavar="FILE", help="Write here, not to standard output.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column, such as an id.")
@click.option("--threshold", metavar="P", help="Of two classes, predict the event from P up.")
@read_options
def command(
    model_path: Path,
    table: str,
    out: Path | None,
    keep: tuple[str, ...],
    threshold: str | None,
    **reading: Any,
) -> None:
    """Write each row's predicted class and probabilities, or its predicted number, as CSV.

    If the table has labels, the figures that a run would give on it go to standard error.
    """
    model_path = model_file.located(model_path)
    model, found = model_file.load(model_path), sources.find(table, ReadOptions(**reading))
    if threshold is not None:
        given = Element(threshold, "threshold", "--threshold")
        model = model.with_threshold(read_threshold(given, model.schema))
        event = model.schema.class_names[model.schema.event]
        terminal.say(f"predicting {quoted(event)} from probability {threshold} up")
    if out:
        _refuse_to_replace(out, [model_path, *sources.files_at([table])])
    rows = SourceTable(found, model.schema, predicting=True)
    with files.output(out) as file:
        figures = predictions.write(model, rows, keep, file)
    if figures:
        click.echo(text.of_sections(figures), err=True)


def _refuse_to_replace(out: Path, inputs: list[Path]) -> None:
    if not os.path.isfile(out):
        return
    if any(path.is_file() and out.samefile(path) for path in inputs):
        raise click.UsageError(f"--out would replace the input {out}; choose another file")
    real = out.resolve()
    if real.name in (*RESERVED_NAMES, "peers.yaml") or real.suffix == ".key" or is_signed(real):
        raise click.UsageError(
            f"--out would replace {out}, which a run needs or wrote; choose another file"
        )
