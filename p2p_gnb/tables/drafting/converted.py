"""A table as `--convert` leaves it, for a draft, which has no schema yet to name its gap codes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from p2p_gnb.federation.formula import Conversion
from p2p_gnb.federation.schema import Column, Schema
from p2p_gnb.tables import header, numbers
from p2p_gnb.tables.convert import Converter
from p2p_gnb.tables.derived.formulas import Evaluator
from p2p_gnb.tables.derived.recipe import Recipe
from p2p_gnb.tables.drafting.profile import GAP_MARK
from p2p_gnb.tables.grid import Chunk, Grid
from p2p_gnb.tables.spellings import is_word
from p2p_gnb.tables.values import Values


class ConvertedGrid:
    """Words among the numbers that go in come out as they are, for the draft to judge."""

    def __init__(self, grid: Grid, conversions: Sequence[Conversion]) -> None:
        targets = (*(Column(name) for name in dict.fromkeys(name for name, _ in conversions)),)
        self._recipe = Recipe(Schema(None, targets), conversions, drafting=True)
        self._grid, self._inputs = grid, Converter(self._recipe, grid)
        self.header, self.header_place = [*grid.header], grid.header_place
        self._made: dict[int, Column] = {}
        places = header.locate(grid, targets, {target.name for target in targets})
        for column, place in zip(self._recipe.schema.features, places, strict=True):
            self._made[place if place >= 0 else len(self.header)] = column
            self.header += [column.name] * (place < 0)

    def chunks(self, numbers: Sequence[int], texts: Sequence[int]) -> Iterator[Callable[[], Chunk]]:
        inputs = {*self._inputs.places.values()}
        as_text = sorted(inputs | ({*texts} - {*self._made}))
        as_numbers = [p for p in numbers if p not in inputs and p not in self._made]
        for parse in self._grid.chunks(as_numbers, as_text or [0] * (not as_numbers)):
            yield partial(self._converted, parse, texts)

    def _converted(self, parse: Callable[[], Chunk], texts: Sequence[int]) -> Chunk:
        chunk, places = parse(), self._inputs.places
        strays = {p: {*filter(_is_stray, chunk.texts[p].cells)} for p in self._inputs.numbers}
        values = Values(Schema(None, (), (*(word for each in strays.values() for word in each),)))
        mark = numbers.decimal_mark(chunk, self._inputs.numbers, self.header)
        formulas = Evaluator(values, chunk, places, mark, False)
        made = chunk._replace(
            numbers={p: each for p, each in chunk.numbers.items() if p not in self._made},
            texts={p: each for p, each in chunk.texts.items() if p not in self._made},
            nominal={p: each for p, each in chunk.nominal.items() if p not in self._made},
        )
        for place, column in self._made.items():
            assert column.formula
            if place in texts or isinstance(formulas.result(column.formula), Column | str):
                made.texts[place] = formulas.cells(column)
                continue
            made.numbers[place] = formulas.numbers(column.formula)
            for source in (places[c.name] for c in column.read if strays.get(places[c.name])):
                cells = [cell * (cell in strays[source]) for cell in chunk.texts[source].cells]
                made.texts[place] = chunk.texts[source]._replace(cells=cells)
        return made


def _is_stray(cell: str) -> bool:
    return is_word(cell) or cell.strip() == GAP_MARK
