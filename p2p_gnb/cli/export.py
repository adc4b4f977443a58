"""`p2p-gnb export`."""

from pathlib import Path

import click

from p2p_gnb import files
from p2p_gnb.cli.options import PATH
from p2p_gnb.export import sql, xgboost
from p2p_gnb.results import model_file


@click.command("export")
@click.argument("model_path", type=PATH, metavar="MODEL")
@click.option("--to", type=click.Choice(["sql", "xgboost"]), required=True, help="The format.")
@click.option("--table", metavar="NAME", help="The table that SQL reads.  [default: input]")
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column, such as an id.")
def command(model_path: Path, to: str, table: str | None, keep: tuple[str, ...]) -> None:
    """Print a model as one SELECT for SQLite and PostgreSQL, or trees as XGBoost's JSON."""
    if to != "sql" and (table is not None or keep):
        raise click.UsageError("--table and --keep go only with --to sql")
    if "" in (table, *keep):
        raise click.UsageError("--table and --keep need a name")
    model = model_file.load(model_path)
    text = sql.select(model, table or "input", keep) if to == "sql" else xgboost.dump(model)
    with files.output(None) as file:
        file.write(text.encode())
