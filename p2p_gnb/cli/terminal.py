"""What a person sees. Results go to standard output; progress and errors to standard error."""

import logging
import sys
import unicodedata
from collections.abc import Sequence
from typing import Any

import click

from p2p_gnb.cli.bar import Bar
from p2p_gnb.errors import P2PError
from p2p_gnb.text import printable

_COLOURS = {"warning": "yellow", "error": "red", "hint": "cyan"}
MAX_COLUMNS = 12


def say(text: str, kind: str = "") -> None:
    label = click.style(f"{kind}: ", _COLOURS[kind], bold=True) if kind else ""
    click.echo(f"p2p-gnb: {label}{printable(text)}", file=sys.stderr)


def show_error(error: P2PError) -> None:
    say(error.message, "error")
    if error.hint:
        say(error.hint, "hint")


class Progress(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._bar, self._detected = Bar(), set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if (fraction := getattr(record, "progress", None)) is not None:
            self._bar.update(record.getMessage(), fraction)
        elif record.levelno >= logging.INFO and getattr(record, "shown", True):
            if getattr(record, "event", "") == "detected":  # a table may be opened twice
                if record.getMessage() in self._detected:
                    return
                self._detected.add(record.getMessage())
            self._bar.clear()
            say(record.getMessage(), "warning" if record.levelno >= logging.WARNING else "")

    def close(self) -> None:
        self._bar.clear()
        super().close()


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column left and the others right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(_width(row[i]) for row in cells) for i in range(len(cells[0]))]
    lines = []
    for first, *rest in cells:
        padded = [" " * (w - _width(cell)) + cell for cell, w in zip(rest, widths[1:], strict=True)]
        lines.append("  ".join([first + " " * (widths[0] - _width(first)), *padded]).rstrip())
    return "\n".join(lines)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def classification_report(metrics: dict[str, Any]) -> str:
    rows, matrix = metrics["rows"], metrics["confusion_matrix"]
    if not rows:
        noisy = metrics.get("privacy")
        return "No global metrics were released." if noisy else "No test rows, so no metrics."
    shares, counts = ("precision", "recall", "f1"), ("support", "tp", "fp", "tn", "fn")
    lines = [["class", *shares, "support", "TP", "FP", "TN", "FN"]]
    for name, found in metrics["per_class"].items():
        lines.append(
            [name, *(figure(found[k]) for k in shares), *(f"{found[k]:,}" for k in counts)]
        )
    for mean in ("macro", "weighted"):
        lines.append(
            [f"{mean} avg", *(figure(metrics[mean][k]) for k in shares), f"{rows:,}", *[""] * 4]
        )
    parts = [table(lines)]
    names = [*metrics["per_class"]]
    if len(names) <= MAX_COLUMNS:
        body = [[name, *(f"{n:,}" for n in row)] for name, row in zip(names, matrix, strict=True)]
        parts.append(table([["true \\ predicted", *names], *body]))
    right = sum(row[i] for i, row in enumerate(matrix))
    parts.append(f"accuracy {figure(metrics['accuracy'])}: {right:,} of {rows:,} test rows right")
    if interval := (metrics.get("intervals") or {}).get("accuracy"):
        parts[-1] += f" (95% interval {figure(interval[0])} to {figure(interval[1])})"
    if "roc_auc" in metrics:
        parts[-1] += (
            f"\nROC AUC {figure(metrics['roc_auc'])}, log loss {figure(metrics['log_loss'])}"
        )
    if privacy := metrics.get("privacy"):
        parts[-1] += f"\nThese figures include noise, for privacy (epsilon {privacy['epsilon']:g})."
    return "\n\n".join(parts)
