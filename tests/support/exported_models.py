"""Models with random parameters, and what `predict` and each database make of them."""

import csv
import io
import json
import sqlite3
from contextlib import closing
from itertools import compress

import numpy as np
from adbc_driver_postgresql import dbapi

from p2p_gnb.config.element import Element
from p2p_gnb.config.schema_section import read_schema
from p2p_gnb.output import model_file, predictions
from p2p_gnb.output.export import sql
from p2p_gnb.stats.expansion import Expansion
from p2p_gnb.tables import sources
from p2p_gnb.tables.grid import ReadOptions
from p2p_gnb.tables.reader import SourceTable
from support.commands import write


def model_of(kind, features, classes=("no", "yes"), missing=(), rounds=6, depth=3, **changes):
    """Write `model.json`, and return it as loaded."""
    plain = {"label": "y", "features": features, "missing": [*missing]}
    plain |= {"classes": [*map(str, classes)]} if classes else {}
    plain |= {"outcomes": ["time"]} if kind == "cox" else {}
    schema, rng = read_schema(Element.of(plain, "schema", "test")), np.random.default_rng(7)
    derived = Expansion.of(
        schema, changes.get("splines", {}), changes.get("interactions", ())
    ).derived
    strata, numbers = schema.strata, len(schema.numeric) + len(derived)
    sizes = [len(feature.categories) for feature in schema.features]
    counts = np.array(changes.get("class_count", rng.integers(5, 50, strata)))
    content = {"format": 2, "kind": kind, "classes": schema.classes, "schema": plain}
    content |= {"class_count": counts, "mean": rng.normal(size=numbers), "sd": np.ones(numbers)}
    content |= {"rounds": 0, "losses": [], "stopped_by": "tol"}
    if kind == "naive-bayes":
        content |= {"class_prior": counts / counts.sum(), "epsilon": 0, "alpha": 1}
        content |= {"theta": rng.normal(size=(strata, numbers))}
        content |= {"var": rng.uniform(1, 4, (strata, numbers))}
        content |= {"category_count": [rng.integers(30, size=(strata, n)) for n in sizes if n]}
    elif kind == "logistic":
        content |= {"scale": rng.uniform(1, 4, numbers)}
        inputs = 1 + sum(n or 1 for n in sizes) + len(derived)
        content |= {"weights": rng.normal(size=(strata, inputs))}
    elif kind in ("regression", "cox"):
        terms = [
            term
            for f in schema.features
            for term in [f"{f.name}={c}" for c in f.category_names]
            or [f.name, *(column.name for column in derived if column.owner == f.name)]
            if term != changes.get("exposure")
            if not (f.categories and term == f"{f.name}={f.category_names[f.reference_index]}")
        ]
        terms += [column.name for column in derived if len(column.factors) > 1]
        content |= {"family": "binomial" if classes else "gaussian", "terms": terms, "fit": {}}
        content |= {"intercept": 0.3, "coefficients": rng.normal(size=len(terms))}
        content |= {"proportional_hazards": np.ones((len(sizes) + 1, 3))}
        content |= {"event": schema.class_names[1]} if classes else {}
    else:
        outputs = range(strata if strata > 2 else 1)
        content |= {"base": rng.normal(size=len(outputs))}
        content |= {"trees": [_tree(rng, sizes, depth, i) for _ in range(rounds) for i in outputs]}
    text = json.dumps(content | changes, default=lambda value: value.tolist())
    return model_file.load(write("model.json", text))


def _tree(rng, sizes, depth, output):
    inner, leaves = 2**depth - 1, 2**depth
    feature = rng.integers(len(sizes), size=inner).tolist()
    split = [
        np.flatnonzero(rng.random(sizes[i]) < 0.5)
        if sizes[i]
        else (1e39 if rng.random() < 0.1 else int(rng.integers(-16, 16)) / 8)
        for i in feature
    ]
    return {
        "output": output,
        "feature": feature + [-1] * leaves,
        "split": split + [None] * leaves,
        "gaps": rng.integers(2, size=inner + leaves),
        "left": [*range(1, 2 * inner, 2)] + [0] * leaves,
        "value": rng.normal(0, 0.3, inner + leaves),
        "rows": [20] * (inner + leaves),
        "gain": [1.0] * inner + [0.0] * leaves,
    }


def stump(split):
    tree = _tree(np.random.default_rng(0), [0], 1, 0)
    return tree | {"split": [split, None, None], "value": [0, -0.25, 0.25]}


def table_of(columns):
    """Each column's cells are repeated to the length of the longest."""
    rows = max(map(len, columns.values()))
    return {name: [each[i % len(each)] for i in range(rows)] for name, each in columns.items()}


def write_table(table):
    with open("table.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(["row", *table])
        writer.writerows((i, *row) for i, row in enumerate(zip(*table.values(), strict=True)))
    options = ReadOptions(decimal=".", delimiter=",", encoding="utf-8")
    return sources.find("table.csv", options)


def predicted(model, table):
    """Return the header and the rows that `predict` writes."""
    rows = SourceTable(write_table(table), model.schema, predicting=True)
    predictions.write(model, rows, (), out := io.BytesIO())
    header, *rows = csv.reader(io.StringIO(out.getvalue().decode(), newline=""))
    return header, rows


def _quoted(name):
    return '"' + name.replace('"', '""') + '"'


class Database:
    """SQLite, or PostgreSQL if it is given a server."""

    def __init__(self, server=None):
        self.is_sqlite = server is None
        self.connection = (
            dbapi.connect(server.url(), autocommit=True) if server else sqlite3.connect(":memory:")
        )

    def run(self, statement):
        """Return the header and the rows."""
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(statement)
            header = [column[0] for column in cursor.description or ()]
            return header, cursor.fetchall() if header else []

    def load(self, table, name="input", **types):
        """A column's type follows its cells, unless it is given."""
        known = {float: "DOUBLE PRECISION", int: "INTEGER", bool: "BOOLEAN", str: "TEXT"}
        columns = [
            f"{_quoted(column)} {types.get(column) or known[type(cells[0])]}"
            for column, cells in table.items()
        ]
        self.run(f"DROP TABLE IF EXISTS {_quoted(name)}")
        self.run(f"CREATE TEMP TABLE {_quoted(name)} ({', '.join(columns)})")
        insert, rows = f"INSERT INTO {_quoted(name)} VALUES ", zip(*table.values(), strict=True)
        if self.is_sqlite:
            self.connection.executemany(f"{insert} ({', '.join('?' * len(table))})", rows)
        else:
            self.run(insert + ", ".join(f"({', '.join(map(_literal, row))})" for row in rows))

    def agrees(self, model, table, name="input", **types):
        """Assert that the query gives what `predict` does, and refuses no row."""
        assert self.refused(model, table, name, **types) == []

    def refused(self, model, table, name="input", **types):
        """Return the rows that the query refuses, and assert that it gets the others right."""
        table = table_of(table)
        wanted, expected = predicted(model, table)
        self.load(table | {"row": range(len(expected))}, name, **types)
        header, found = self.run(sql.select(model, name, ["row"]))
        assert header == ["row", *wanted]
        found = [row[1:] for row in sorted(found)]
        is_refused = [set(row) == {None} for row in found]
        found, expected = (
            [row for row, left_out in zip(rows, is_refused, strict=True) if not left_out]
            for rows in (found, expected)
        )
        first = int(model.schema.predicts_classes)  # only a class is compared as text
        assert [[*map(str, row[:first])] for row in found] == [row[:first] for row in expected]
        a, b = (np.array([row[first:] for row in rows], float) for rows in (found, expected))
        np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-11)
        return list(compress(zip(*table.values(), strict=True), is_refused))


def _literal(cell):
    return "NULL" if cell is None else "'" + str(cell).replace("'", "''") + "'"
