"""The counts that open a run, before any value is summed.

They find the analyses that would show one site's own totals, and the rows that `min_count` leaves
out. With the guard off, the first kind is only warned of.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from p2p_gnb import events
from p2p_gnb.batch import Ints
from p2p_gnb.errors import PrivacyError
from p2p_gnb.events import Topic
from p2p_gnb.federation.schema import Column
from p2p_gnb.site.members import Members
from p2p_gnb.site.opening import refusals, site_totals, small_cells
from p2p_gnb.site.opening.cell_tables import Cell
from p2p_gnb.site.rows.data import SiteData
from p2p_gnb.site.study import Study, Use
from p2p_gnb.stats import small_counts
from p2p_gnb.stats.tally import Tally, counts
from p2p_gnb.text import listed, quoted

WARNED = "gave a warning, whose words are not logged since they may quote a cell"

# How many rows one person may have. A site says only which of these steps its largest reaches.
_STEPS = np.array(
    [1, 2, 3, 4, 5, *(factor << power for power in range(1, 40) for factor in (3, 4))]
)


class Census(NamedTuple):
    """`guard` has this site's remaining rows, and what was refused.

    `withheld` has the releases that each analysis must do without, and any warning about each.
    `shown` says how any site's own totals can be told from the rest. Any `least` rows are those of
    `min_count` people or more. `coded` has all members' 0s, 1s and 2s for each use, and `lacking`
    their rows that miss a value, for each label that needs complete ones.
    """

    study: Study
    guard: small_cells.Outcome
    cautions: dict[str, list[str]]
    withheld: dict[str, dict[str, str]]
    shown: Sequence[str] = ()
    least: int = 1
    has_repeats: bool = False
    coded: Mapping[Use, Ints] = MappingProxyType({})
    lacking: Mapping[Column | None, int] = MappingProxyType({})

    @property
    def data(self) -> SiteData:
        return self.guard.data

    @property
    def going(self) -> list[str]:
        return [name for name in self.study.analyses if name not in self.guard.refusals]

    def refusing(self, more: Mapping[str, PrivacyError]) -> "Census":
        return self._replace(guard=self.guard._replace(refusals={**more, **self.guard.refusals}))

    def codes_of(self, name: str) -> dict[str, tuple[list[int], list[int]]]:
        """For each number that an analysis sums, its 0s, 1s and 2s here and at the other sites."""
        use = next(iter(self.data.study.uses([name])))
        own = self.data.cells[use].total()["coded"]
        both = zip(own.T.tolist(), (self.coded[use] - own).T.tolist(), strict=True)
        names = [column.name for column in use.query.columns if not column.categories]
        return dict(zip(names, both, strict=True))

    def left_out_in_words(self) -> list[str]:
        """Readers of the report see this, so it names no category, and no class."""
        if not self.guard.rows:
            return []
        names = (quoted(column.name) for cell in self.guard.cells for column in cell.columns)
        reasons = [f"rare in {listed(columns)}"] if (columns := list(dict.fromkeys(names))) else []
        if any(cell.sets[1:] for cell in self.guard.cells):
            reasons.append("among the few that only some analyses would use")
        rows = small_counts.shown(self.guard.rows, self.study.privacy.least)
        return [
            f"for min_count {self.study.privacy.least}, {rows} rows were left out of the whole "
            f"study, as they were {', or '.join(reasons) or 'too few'}"
        ]


def take(study: Study, data: SiteData, members: Members) -> Census:
    cautions: dict[str, list[str]] = {name: [] for name in study.analyses}
    census = Census(study, small_cells.Outcome(data, {}), cautions, {n: {} for n in study.analyses})
    if study.privacy.epsilon:  # nothing exact may be sent
        return census._replace(has_repeats=study.schema.id is not None)
    own_most = data.most_rows_of_a_person() if study.schema.id else 1
    own = counts(incomplete=data.missing > 0, reaches=own_most > _STEPS)
    sites, total = members.count("the census", Tally.joined([site_totals.tally(data), own])).split()
    most, least = int(_STEPS[np.count_nonzero(total["reaches"])]), study.privacy.least
    census = census._replace(least=(least - 1) * most + 1, has_repeats=most > 1)
    census = _with_site_totals(census, members, sites)
    if not study.privacy.is_guarded:
        return census

    columns = zip(study.schema.with_label, total["incomplete"], strict=True)
    incomplete = {column.name for column, sites_missing in columns if sites_missing}
    rule = small_cells.Rule(data, members, incomplete, (least - 1) * own_most + 1)
    while True:
        refused = census.guard.refusals
        census = census._replace(guard=rule.apply(refused)).refusing(refused)
        if not (census.guard.rows and (going := census.going)):
            break
        # A site that had only a few rows may now have none. If that costs an analysis, the rows
        # that were left out for its sake come back.
        sites = members.count("the sites that are left", site_totals.tally(census.data))
        census = _with_site_totals(census, members, sites)
        if census.going == going:
            break
    for name, release, cell in census.guard.withheld:
        warning = _untested(least, cell) if release == small_cells.FIGURES else ""
        census.withheld[name].setdefault(release, warning)
    return census


def _untested(least: int, cell: Cell) -> str:
    names = listed([quoted(column.name) for column in cell.columns])
    return (
        f"for min_count {least}, the model is kept but was not tested, since the rows that test it "
        f"have too few people{f' for {names}' if names else ''}: use fewer folds, or a holdout"
    )


def _with_site_totals(census: Census, members: Members, sites: Tally) -> Census:
    privacy, shown = census.study.privacy, []
    for reason, names in site_totals.shown(census.data, members, sites):
        is_hidden = privacy.is_guarded and not privacy.shares_site_totals
        if is_hidden and reason.optional:
            for name in names:
                census.withheld[name][reason.optional] = f"{reason.text}, so there are no metrics"
        elif is_hidden:
            lacked = site_totals.mostly_missing(census.study, sites)
            errors = {
                n: refusals.of_site(census.study, n, reason, census.guard.cells, lacked)
                for n in names
            }
            census = census.refusing(errors)
        elif names:
            shown.append(reason.text)
            for name in [] if privacy.shares_site_totals else names:
                census.cautions[name].append(reason.text)
    return census._replace(shown=shown)


def finish(census: Census, members: Members) -> Census:
    """Add the exact counts, which wait until the rows are settled and every site has consented."""
    if census.study.privacy.epsilon or not census.going:
        return census
    for text in dict.fromkeys(text for texts in census.cautions.values() for text in texts):
        events.warn(Topic.MODEL, text, WARNED)
    for text in census.left_out_in_words():
        events.warn(Topic.MODEL, text, WARNED)
    for name in census.going:
        for text in filter(None, census.withheld[name].values()):
            events.warn(Topic.MODEL, f"{name}: {text}" if name else text, WARNED)
    data, uses = census.data, [use for use in census.study.uses(census.going) if use.is_counted]
    going = [census.study.analyses[name].schema.label for name in census.going]
    labels = list(dict.fromkeys(label for label in going if label and label.needs))
    own = [data.cells[use].total().only(["coded"]) for use in uses]
    own.append(counts(lacking=[data.lacking[label] for label in labels]))
    *coded, lacking = members.count("the codes", Tally.joined(own)).split()
    return census._replace(
        coded={use: total["coded"] for use, total in zip(uses, coded, strict=True)},
        lacking=dict(zip(labels, lacking["lacking"].tolist(), strict=True)),
    )
