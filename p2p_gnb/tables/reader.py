"""The one reader: sources, checked against a schema, as a table."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from p2p_gnb.batch import Batch
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.tables import header
from p2p_gnb.tables.convert import Converter
from p2p_gnb.tables.grid import Chunk, Coded, Expected, Source
from p2p_gnb.tables.table import StreamedTable
from p2p_gnb.tables.threads import MAX_THREADS, cores, in_order

_POSITIONS_PER_SOURCE = 1 << 40


class SourceTable(StreamedTable):
    def __init__(
        self,
        sources: Sequence[Source],
        schema: Schema,
        predicting: bool = False,
        threads: int | None = None,
        first_source: int = 0,
    ) -> None:
        more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        super().__init__(sources[0].name + more, schema)
        self.threads = min(threads or cores(), MAX_THREADS)
        self._sources, self._predicting, self._first_source = sources, predicting, first_source

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.batches_with())

    def batches_with(self, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, list[Coded]]]:
        """Yield each batch beside the text of the columns named in `keep`."""
        next_positions: dict[int, int] = {}
        for source, batch, texts in in_order(self._work(keep), self.threads):
            first = next_positions.get(source, source * _POSITIONS_PER_SOURCE)
            next_positions[source] = first + batch.rows
            yield batch._replace(positions=batch.positions + first), texts

    def _work(self, keep: Sequence[str]) -> Iterator[Callable[[], tuple[int, Batch, list[Coded]]]]:
        known = {column.name: column for column in self.schema.with_label}
        for number, source in enumerate(self._sources, self._first_source):
            grid = source.open(Expected.by(self.schema, self._predicting))
            convert = Converter(self.schema, grid, self._predicting)
            kept = [header.locate(grid, [known.get(name, Column(name))])[0] for name in keep]
            numbers = [place for place in convert.numbers if place not in kept]
            for parse in grid.chunks(numbers, sorted({*convert.texts, *kept})):
                yield partial(_converted, number, parse, convert, kept)


def _converted(
    source: int, parse: Callable[[], Chunk], convert: Converter, kept: list[int]
) -> tuple[int, Batch, list[Coded]]:
    chunk = parse()
    return source, convert(chunk), [chunk.texts[place] for place in kept]
