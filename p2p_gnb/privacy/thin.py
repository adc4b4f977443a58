"""When a total is over so few people that it describes them: one patient's mean is their record.

A member can subtract its own part from any total, so what counts is how many others are in it.
"""

from typing import NamedTuple

from p2p_gnb.batch import Array, Ints
from p2p_gnb.errors import PrivacyError
from p2p_gnb.federation.settings import Privacy
from p2p_gnb.text import listed

USUAL_LEAST = 3  # what a run without `min_count` is warned about


def is_thin(people: Ints, least: int) -> Array:
    return (people > 0) & (people < least)


class Limit(NamedTuple):
    """`min_count`, as one member applies it. A cell is safe once no member finds it thin."""

    least: int
    within_site: bool = False

    @classmethod
    def of(cls, privacy: Privacy) -> "Limit | None":
        """With noise there is none, since the check itself would reveal exact counts."""
        if privacy.epsilon or not privacy.min_count:
            return None
        return cls(privacy.min_count, privacy.shares_site_totals)

    def watched(self, own: Ints, total: Ints) -> Ints:
        """The people whom this member answers for: the others', or its own if those show."""
        return own if self.within_site else total - own

    def marks(self, own: Ints, total: Ints) -> Ints:
        return is_thin(self.watched(own, total), self.least).astype(own.dtype)

    def refusal(self, cells: list[str], hint: str) -> PrivacyError:
        whose = "some site has" if self.within_site else "the sites together, or all but one, have"
        return refusal(
            f"{whose} fewer than {self.least} rows for {listed(cells)}",
            f"{hint}; `privacy.min_count` sets the limit",
            "some set of rows is smaller than privacy.min_count",
        )


def refusal(problem: str, hint: str, logged: str) -> PrivacyError:
    """Relays see the `logged` wording, so it must name no column or class."""
    return PrivacyError(f"{problem}, so no value was summed", hint, logged)


def caution(cells: list[str]) -> str:
    return (
        f"the totals describe just one or two people in {listed(cells, 4)}: "
        f"set `privacy: {{min_count: {USUAL_LEAST}}}` to prevent that"
    )
