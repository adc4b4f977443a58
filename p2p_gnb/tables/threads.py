"""Doing pieces of work on other threads, in order and in bounded memory."""

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")

MAX_THREADS = 4  # each holds a few blocks, and one thread has to feed them all


def cores(shared_by: int = 1) -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (count or 1) // shared_by)


def interruptibly(items: Generator[T, None, None]) -> Iterator[T]:
    """Yield the same items, each made on another thread when it is asked for.

    Python acts on Ctrl-C only between calls into a library, and a database can take hours over one.
    """
    requests, answers = SimpleQueue[bool](), SimpleQueue[T | Exception]()

    def serve() -> None:
        with closing(items):
            while requests.get():
                try:
                    answers.put(next(items))
                except Exception as error:
                    answers.put(error)

    threading.Thread(target=serve, name="query", daemon=True).start()
    try:
        while True:
            requests.put(True)
            answer = answers.get()
            if isinstance(answer, StopIteration):
                return
            if isinstance(answer, Exception):
                raise answer
            yield answer
    finally:
        requests.put(False)


def in_order(work: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Yield each piece's result, in the order of the pieces."""
    pieces = iter(work)
    for piece in pieces:
        yield piece()
        if threads > 1:  # the first piece is all that most tables have
            break
    if threads == 1 or (second := next(pieces, None)) is None:
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        pending = deque([pool.submit(contextvars.copy_context().run, second)])
        for piece in pieces:
            pending.append(pool.submit(contextvars.copy_context().run, piece))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
