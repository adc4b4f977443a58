"""Running nodes as threads, for Python callers: it needs no main guard, and suits notebooks."""

import threading
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from p2p_gnb.node import Node, run
from p2p_gnb.results.report import Results


def run_all(nodes: Sequence[Node]) -> Results:
    """Return the first site's results, or raise the error of the one that made them fail."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(nodes)) as pool:
        try:
            running = [pool.submit(run, node._replace(cancelled=stop.is_set)) for node in nodes]
            first = wait(running, return_when=FIRST_EXCEPTION).done
        finally:
            stop.set()
    errors = [error for future in (*first, *running) if (error := future.exception())]
    if errors:
        raise min(errors, key=lambda error: getattr(error, "secondhand", False))
    return next(filter(None, (future.result() for future in running)))
