"""Running nodes as threads, for Python callers: it needs no main guard, and suits notebooks."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from p2p_gnb.site.node import Node

T = TypeVar("T")


def run_all(run: Callable[[Node], T], nodes: Sequence[Node]) -> list[T]:
    """Return each node's result, or raise the error of the one that made them fail."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(nodes)) as pool:
        try:
            stoppable = (node._replace(cancelled=stop.is_set) for node in nodes)
            running = [pool.submit(contextvars.copy_context().run, run, node) for node in stoppable]
            first = wait(running, return_when=FIRST_EXCEPTION).done
        finally:
            stop.set()
    errors = [error for future in (*first, *running) if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: getattr(error, "secondhand", False))
    return [future.result() for future in running]
