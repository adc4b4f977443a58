"""The keys that every table of effects takes, and their defaults."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from p2p_gnb.analyses.entry import Entry
from p2p_gnb.analyses.learner import Learner

MODEL_ERRORS, ROBUST_ERRORS = "model", "robust"


@dataclass(frozen=True)
class EffectsModel(Learner):
    """Its table and its model are fitted on every complete row, whatever is held out to test on."""

    infers = True
    writes_table = True

    errors: str = field(default=MODEL_ERRORS, kw_only=True)
    tested: bool = field(default=True, kw_only=True)

    @property
    def is_tested(self) -> bool:
        return self.tested

    def with_common_keys(self, entry: Entry, may_be_overdispersed: bool = False) -> Self:
        """Return a copy with `errors` and `tested` as the entry gives them.

        The model's own errors are too small for overdispersed counts, and for people with several
        rows, so robust errors are the default wherever either is possible.
        """
        fields = entry.fields
        errors = ROBUST_ERRORS if may_be_overdispersed or entry.schema.id else MODEL_ERRORS
        if "errors" in fields:
            errors = fields["errors"].choice([MODEL_ERRORS, ROBUST_ERRORS])
        tested = fields["tested"].flag() if "tested" in fields else entry.tests_effects
        return replace(self, errors=errors, tested=tested)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.tested:  # left out, so that results signed without the key still verify
            del settings["tested"]
        return settings
