"""Progress and findings of a read, as log events that a terminal may show."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)


def report(name: str, done: float, total: float) -> None:
    log.debug("%s", name, extra={"progress": done / max(total, done, 1), "logged": ""})


def detected(name: str, facts: Iterable[str]) -> None:
    log.info("%s: %s", name, ", ".join(filter(None, facts)), extra={"event": "detected"})
