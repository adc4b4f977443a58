"""Events: what a run reports as it goes. Listeners show them on a screen or write them to a log.

Listeners belong to the current context (see `contextvars`). So peers that run as threads of one
process each have their own, and a program's `logging` is left as it was.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum, StrEnum, auto
from typing import NamedTuple


class Level(IntEnum):
    """The severity of an event, with the same numbers as in `logging`."""

    DEBUG = 10
    INFO = 20
    WARNING = 30
    ERROR = 40


class Topic(StrEnum):
    """What an event is about. Its name, in lower case, is on each line of the log."""

    START = auto()
    DETECTED = auto()
    READ = auto()
    WAITING = auto()
    RESUMED = auto()
    JOINED = auto()
    RESTART = auto()
    ANALYSIS = auto()
    ROUND = auto()
    BUSY = auto()
    MODEL = auto()
    METRICS = auto()
    MOVED = auto()
    SIGNED = auto()
    DONE = auto()
    FAILED = auto()
    INTERRUPTED = auto()
    LINK = auto()
    SUMMED = auto()
    LEFT = auto()
    STUDY = auto()
    # Anything else, by where it comes from.
    NODE = auto()
    SITE = auto()
    TABLES = auto()
    RING = auto()


class Event(NamedTuple):
    """One report, as text `shown` on this site's screen and text `logged`. Either may be empty.

    People share logs, so `logged` must quote no value from a table, and no figure about this site.
    """

    level: Level
    topic: Topic
    shown: str
    logged: str


class Progress(NamedTuple):
    """The `fraction` of some long work that is done. `doing` names it, as in "reading a.csv"."""

    doing: str
    fraction: float


Listener = Callable[[Event | Progress], None]

_listeners = ContextVar[tuple[Listener, ...]]("listeners", default=())


@contextmanager
def listening(listener: Listener, alone: bool = False) -> Iterator[None]:
    """Send events to `listener` during the block. If `alone`, send them to no other."""
    token = _listeners.set((listener,) if alone else (*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextmanager
def muting(*topics: Topic, level: Level | None = None) -> Iterator[None]:
    """Drop the events on these topics during the block, unless they are at least of `level`."""
    outer = _listeners.get()

    def pass_on(event: Event | Progress) -> None:
        if (
            isinstance(event, Progress)
            or event.topic not in topics
            or (level and event.level >= level)
        ):
            for listener in outer:
                listener(event)

    with listening(pass_on, alone=True):
        yield


def emit(event: Event | Progress) -> None:
    """Send an event to every listener. If there are none, a warning or error goes to `logging`."""
    listeners = _listeners.get()
    for listener in listeners:
        listener(event)
    if not listeners and isinstance(event, Event) and event.level >= Level.WARNING:
        import logging

        logging.getLogger("p2p_gnb").log(event.level, "%s", event.shown)


def debug(topic: Topic, text: str) -> None:
    """Write a line to the log only."""
    emit(Event(Level.DEBUG, topic, "", text))


def info(topic: Topic, text: str, logged: str | None = None) -> None:
    """Show `text` and log it. If `logged` is given, the log gets that instead."""
    emit(Event(Level.INFO, topic, text, text if logged is None else logged))


def warn(topic: Topic, text: str, logged: str | None = None) -> None:
    """Show `text` as a warning and log it. If `logged` is given, the log gets that instead."""
    emit(Event(Level.WARNING, topic, text, text if logged is None else logged))


def progress(table: str, done: float, total: float) -> None:
    """Report that `done` out of `total` of the named table has been read."""
    emit(Progress(f"reading {table}", done / max(total, done, 1)))
