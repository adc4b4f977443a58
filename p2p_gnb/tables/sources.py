"""From what a user typed to the sources it names."""

from pathlib import Path

from p2p_gnb.tables.delimited import TextSource
from p2p_gnb.tables.grid import ReadOptions, Source


def find(location: str, options: ReadOptions) -> list[Source]:
    return [TextSource(Path(location), options)]
