"""The one reader: sources, checked against a schema, as a table."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from p2p_gnb.batch import PLACES_PER_FILE, Batch
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.tables import header
from p2p_gnb.tables.convert import Converter
from p2p_gnb.tables.derived.recipe import Recipe
from p2p_gnb.tables.grid import Chunk, Coded, Source, conversions_of
from p2p_gnb.tables.losses import Losses
from p2p_gnb.tables.table import StreamedTable
from p2p_gnb.tables.threads import MAX_THREADS, cores, in_order

_Piece = tuple[int, Batch, Losses, list[Coded]]  # with the number of its source


class SourceTable(StreamedTable):
    """With a `first_source` it is one part of a table, and leaves its losses for others to tell."""

    def __init__(
        self,
        sources: Sequence[Source],
        schema: Schema,
        predicting: bool = False,
        threads: int | None = None,
        first_source: int | None = None,
    ) -> None:
        more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        super().__init__(sources[0].name + more, schema)
        self.threads = min(threads or cores(), MAX_THREADS)
        self._sources, self._first_source = sources, first_source
        self._recipe = Recipe(schema, conversions_of(sources[0]), predicting)

    def file_name(self, number: int) -> str:
        return self._sources[number].name

    def batches(self) -> Iterator[Batch]:
        return (batch for batch, _ in self.batches_with())

    def batches_with(self, keep: Sequence[str] = ()) -> Iterator[tuple[Batch, list[Coded]]]:
        """Yield each batch beside the text of the columns named in `keep`."""
        next_positions: dict[int, int] = {}
        total, schema = Losses(), self._recipe.schema
        for source, batch, losses, texts in in_order(self._work(keep), self.threads):
            first = next_positions.get(source, source * PLACES_PER_FILE)
            next_positions[source] = first + losses.rows  # a row that is removed moves no other
            total += losses
            if schema.id:
                yield batch._replace(own_places=batch.places + first), texts
            else:
                yield batch._replace(positions=batch.positions + first), texts
        self.losses = total
        if self._first_source is None:
            total.tell(self.name, schema)

    def _work(self, keep: Sequence[str]) -> Iterator[Callable[[], _Piece]]:
        known, expected = self._recipe.columns, self._recipe.expected()
        for number, source in enumerate(self._sources, self._first_source or 0):
            grid = source.open(expected)
            convert = Converter(self._recipe, grid)
            kept = [header.locate(grid, [known.get(name, Column(name))])[0] for name in keep]
            texts = {*convert.texts, *kept}
            numbers = [place for place in convert.numbers if place not in texts]
            # If conversions make every column from nothing, one is still read to count the rows.
            for parse in grid.chunks(numbers, sorted(texts) or [0] * (not numbers)):
                yield partial(_converted, number, parse, convert, kept)


def _converted(
    source: int, parse: Callable[[], Chunk], convert: Converter, kept: list[int]
) -> _Piece:
    batch, chunk, losses = convert(parse())
    return source, batch, losses, [chunk.texts[place] for place in kept]
