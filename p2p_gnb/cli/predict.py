"""`p2p-gnb predict`."""

import os
from pathlib import Path
from typing import Any

import click

from p2p_gnb import files
from p2p_gnb.cli.options import PATH, read_options
from p2p_gnb.evaluation.brief import classification_report
from p2p_gnb.report import text
from p2p_gnb.results import model_file, predictions
from p2p_gnb.results.folder import RESERVED_NAMES
from p2p_gnb.tables import sources
from p2p_gnb.tables.grid import ReadOptions
from p2p_gnb.tables.reader import SourceTable


@click.command("predict")
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.argument("table")
@click.option("--out", type=PATH, metavar="FILE", help="Write here, not to standard output.")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column, such as an id.")
@read_options
def command(
    model_path: Path, table: str, out: Path | None, keep: tuple[str, ...], **reading: Any
) -> None:
    """Write each row's predicted class and probabilities as CSV.

    If the table has labels, a classification report goes to standard error.
    """
    model_path = model_file.located(model_path)
    model, found = model_file.load(model_path), sources.find(table, ReadOptions(**reading))
    beside = [model_path.with_name(name) for name in RESERVED_NAMES]
    for path in (model_path, *(Path(source.name) for source in found), *beside):
        if out and os.path.isfile(out) and os.path.isfile(path) and out.samefile(path):
            problem = (
                f"--out would replace {path}, which is an input or a result of the model's run"
            )
            raise click.UsageError(f"{problem}; choose another file")
    rows = SourceTable(found, model.schema, predicting=True)
    with files.output(out) as file:
        metrics = predictions.write(model, rows, keep, file)
    if metrics["rows"]:
        click.echo(text.of_sections([classification_report(metrics)]), err=True)
