"""Asking each site to consent to what subtracting an earlier run's results would reveal.

A site knows only its own ledger, so it finds *possible disclosures*: small differences from an
earlier run, which changes at other sites may hide. The members add up those differences, tell any
new site that its totals would show, and refuse each analysis that some site declines.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Array, Ints
from p2p_gnb.config.keys import Identity
from p2p_gnb.config.schema import Column, Schema
from p2p_gnb.errors import PrivacyError
from p2p_gnb.node.gate import ExactCounts, Gate
from p2p_gnb.node.plan import Plan
from p2p_gnb.node.rows import SiteRows
from p2p_gnb.privacy.cells import Limit
from p2p_gnb.privacy.differences import FEW_ROWS, FIGURES, SetPair
from p2p_gnb.privacy.ledger import ALL, ROWS, SITE, LedgerEntry, StoredRowSet, checksum, column_tags
from p2p_gnb.privacy.ledger_check import FEW_SITES, Disclosure, EntryPair, LedgerCheck, Question
from p2p_gnb.stats.small_counts import is_small
from p2p_gnb.stats.tally import counts
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.text import listed

MAX_DISCLOSURES = 10_000  # that a site puts to the others; any more are taken to be real

_RUN_DIGITS = 11  # of a run's id: as many as fit in a count
_KEY_SIZE = 7  # the integers that name one comparison: a run, two entries, two sets, two classes


class Consent(NamedTuple):
    """The consent given by --allow: to the disclosures with these `codes`, or to all of them.

    A site that lacks consent declines the analyses concerned or, if `holds_back_all`, every one.
    """

    codes: tuple[str, ...] = ()
    to_all: bool = False
    holds_back_all: bool = False

    def covers(self, question: Question) -> bool:
        return self.to_all or question.code in self.codes

    def unused(self, question: Question | None) -> list[str]:
        """Return the consent codes that were given but are not this question's."""
        return [code for code in self.codes if not question or code != question.code]


class ConsentNeeded(PrivacyError):
    """The ledger objects to a run, unless this site consents to it by giving the `code`."""

    code = ""


class Decision(NamedTuple):
    """The error for each set of columns that a site declined, and whether any site will test."""

    declined: Mapping[Schema, PrivacyError]
    anyone_tests: bool

    def refusals(self, plan: Plan) -> dict[str, PrivacyError]:
        """Return the error of each analysis that was declined, by its name."""
        return {
            name: self.declined[analysis.schema]
            for name, analysis in plan.analyses.items()
            if analysis.schema in self.declined
        }


def how_to_allow(question: Question) -> str:
    hint = f"does this site accept that? If so, run again with --allow {question.code}"
    if question.code.startswith(ROWS):
        return f"to avoid it, keep the earlier rows and settings. Or {hint}"
    return hint


def ledger_entries(
    start: LedgerEntry, identity: Identity, rows: SiteRows, schemas: Sequence[Schema]
) -> list[LedgerEntry]:
    """Return this run as the ledger would hold it: a copy of `start` for each set of columns."""
    plan, key = rows.plan, identity.subkey("ledger")
    guarantee = plan.privacy.guarantee or {}
    entries = []
    for schema in schemas:
        columns = sorted((_definition(c), c.category_names) for c in schema.with_beside_values)
        names = [name for name, analysis in plan.analyses.items() if analysis.schema == schema]
        sets = rows.row_sets[schema]
        entry = start._replace(
            epsilon=guarantee.get("epsilon"),
            delta=guarantee.get("delta"),
            columns=checksum([columns, schema.class_names]),
            sets={name: StoredRowSet.of(fingerprint, key) for name, fingerprint in sets.items()},
            outcome=schema.label.name if schema.label else "",
            classes=schema.class_names,
            features=_tags(rows, schema, key),
            sums=sorted({release.name for name in names for release in plan.releases(name)}),
            left_out=list(rows.left_out),
        )
        entries.append(entry)
    return entries


def _tags(rows: SiteRows, schema: Schema, key: bytes) -> dict[str, str]:
    """Return each column's short hashes, by which a later run can tell that values were edited.

    A column that only feeds a formula gets "", so that runs which share it are still compared.
    """
    plan = rows.plan
    columns = schema.with_beside_values
    tags = {column.name: "" for used in columns for column in (used, *used.read)}
    if plan.is_exact:  # with noise, rows have secret positions, so their slots say nothing
        index_of = {column.name: index for index, column in enumerate(plan.schema.columns)}
        names = [column.name for column in columns if column.name in index_of]
        sums = rows.findings.counts["column_sums"][plan.populations.index(schema.population)]
        tags |= column_tags(names, sums[[index_of[name] for name in names]], key)
    return tags


def _definition(column: Column) -> str:
    """Return a column's name with its formulas, so that another formula makes another column.

    Otherwise every row would seem to have been edited, which would hide a few that were removed.
    """
    if not column.formula:
        return column.name
    inner = (_definition(used) for used in column.formula.inputs if used.formula)
    return "; ".join([f"{column.name} = {column.formula.text}", *inner])


def obtain(
    check: LedgerCheck, schemas: Sequence[Schema], consent: Consent, gate: Gate, tests: bool
) -> Decision:
    """Ask all sites to consent to what the run would reveal, and record the run in the ledger.

    `check` has a ledger entry for each of the `schemas`. If all are declined, an error is raised.
    `tests` is false if this site was told to train on all its rows.
    """
    # A new site must hear even of what it has accepted, since its own rows may have changed.
    possible = [d for d in check.disclosures if not d.is_accepted or d.permit.kind == SITE]
    asked = possible[:MAX_DISCLOSURES]
    overspending = check.overspending()
    objects = bool(overspending or check.question([]))
    own = counts(disclosures=_in_own_slot(gate, len(asked)), objecting=[objects], testing=[tests])
    roll_call = gate.poll("the roll call", own)
    sizes = roll_call["disclosures"].tolist()

    real: list[Disclosure] = []
    is_new_site = False
    if any(sizes):
        real = _not_hidden(check, asked, sizes, gate) + possible[MAX_DISCLOSURES:]
        is_new_site = _tell_new_sites(check, real, gate)
    question = check.question(real, is_new_site)
    if not check.is_resumed and (unused := consent.unused(question)):
        events.warn(Topic.NODE, f"nothing in this run needs the consent code {listed(unused)}")

    # In a resumed run the journal has the verdicts, so only the words of a refusal are needed.
    refusal, accepted = None, None
    own_declined: set[int] = set()
    if overspending and not check.is_resumed:
        refusal, own_declined = overspending, set(range(len(schemas)))
    elif question and (check.is_resumed or not consent.covers(question)):
        logged = "compared with an earlier run, it would reveal more than that site has agreed to"
        refusal = ConsentNeeded(question.text, how_to_allow(question), logged)
        refusal.code = question.code
        if not check.is_resumed:
            own_declined = set(range(len(schemas))) if consent.holds_back_all else question.entries
    else:
        accepted = question
    declined = {}
    if any(sizes) or roll_call["objecting"].any():
        declined = _hear_verdicts(gate, len(schemas), own_declined, refusal)
    if accepted:
        shown = f"allowed by your consent: {accepted.text}"
        events.warn(Topic.NODE, shown, f"consented to {accepted.code}")

    permits = {d.permit for d in check.disclosures if d.is_accepted}
    permits |= {d.permit for d in real if d.permit.kind == SITE}
    check.record(set(declined), accepted, permits)
    anyone_tests = bool(roll_call["testing"].any())
    return Decision({schemas[entry]: error for entry, error in declined.items()}, anyone_tests)


def _in_own_slot(gate: Gate, value: int) -> list[int]:
    """Return zeros with `value` at this member's index, so that a total shows who gave what."""
    slots = [0] * len(gate.names)
    slots[gate.position] = int(value)
    return slots


def _short_id(run: str) -> int:
    return int(run[:_RUN_DIGITS], 16)


def _not_hidden(
    check: LedgerCheck, possible: Sequence[Disclosure], sizes: list[int], gate: Gate
) -> list[Disclosure]:
    """Return those of this site's possible disclosures that other sites' changes do not hide.

    `sizes` is how many each member has. They are shared first, so each site can count its changes.
    """
    own_keys = [(_short_id(d.entries.run), d.entries.new, d.entries.old, *d.sets) for d in possible]
    slots = np.zeros((sum(sizes), _KEY_SIZE), np.int64)
    first = sum(sizes[: gate.position])
    slots[first : first + len(own_keys)] = np.reshape(own_keys, (-1, _KEY_SIZE))
    shared = gate.poll("the possible disclosures", counts(keys=slots))["keys"].tolist()
    keys = list(dict.fromkeys(map(tuple, shared)))

    has_few_rows, sites_changed = np.zeros(len(keys), bool), np.zeros(len(keys), np.int64)
    if gate.exact:  # a run with noise sends no count of rows, so no site's change hides anything
        has_few_rows, sites_changed = _count_changes(check, keys, gate.exact)
    index_of = {key: index for index, key in enumerate(keys)}
    real = []
    for disclosure, key in zip(possible, own_keys, strict=True):
        if disclosure.permit.kind == ROWS:
            is_real = has_few_rows[index_of[key]]
        else:
            is_real = disclosure.sites + sites_changed[index_of[key]] <= FEW_SITES
        if is_real:
            real.append(disclosure)
    return real


def _count_changes(
    check: LedgerCheck, keys: Sequence[tuple[int, ...]], exact: ExactCounts
) -> tuple[Array, Ints]:
    """Sum all sites' changes since earlier runs, for each pair of row sets named in `keys`.

    Return whether only a few rows differ, and how many sites changed a tenth of their rows or more.
    A site that was not in the earlier run adds nothing, and so hides nobody.
    """
    runs = {_short_id(run): run for run in check.history.earlier}
    rows = np.zeros((len(keys), FIGURES), np.int64)
    whole = np.zeros((len(keys), FIGURES), np.int64)  # the same, with the classes together
    has_changed_much = [False] * len(keys)
    for i, (run, new, old, *sets) in enumerate(keys):
        if comparison := check.history.comparisons.get(EntryPair(runs.get(run, ""), new, old)):
            pair = SetPair(*sets)
            rows[i], whole[i] = comparison.rows_apart(pair), comparison.rows_apart(pair.whole)
            has_changed_much[i] = comparison.has_changed_much
    enough = max(FEW_ROWS, check.min_rows)  # a larger count would change nothing, and tell more
    own = counts(rows=rows.clip(max=enough), whole=whole.clip(max=enough), sites=has_changed_much)
    total = exact.sum("the changed rows", own)

    # A few rows in one class matter by themselves only if the whole sets are much the same.
    is_few = is_small(total["rows"], FEW_ROWS) & (total["whole"] < FEW_ROWS)
    if check.min_rows > 1:
        limit = Limit.of(check.privacy)._replace(least=check.min_rows)
        votes = counts(small=limit.finds_small(own["rows"], total["rows"]))
        is_few |= exact.sum("the votes on small changes", votes)["small"] > 0
    return np.asarray(is_few.any(axis=1)), total["sites"]


def _tell_new_sites(check: LedgerCheck, real: Sequence[Disclosure], gate: Gate) -> bool:
    """Tell each new site that its totals would show. Return whether this site must consent.

    A site with no rows now is not new. If it had some before, its own ledger raises the question.
    """
    about = [
        [d for d in real if d.permit.kind == SITE and d.permit.subject == name]
        for name in gate.names
    ]
    own = counts(
        shows=[bool(disclosures) for disclosures in about],
        news=[not all(d.is_accepted for d in disclosures) for disclosures in about],
    )
    total = gate.poll("the new sites", own)
    has_rows = any(any(entry.sets[ALL].counts) for entry in check.history.entries)
    is_accepted = not total["news"][gate.position] and all(check.history.repeats)
    return bool(total["shows"][gate.position]) and has_rows and not is_accepted


def _hear_verdicts(
    gate: Gate, entries: int, own_declined: set[int], refusal: PrivacyError | None
) -> dict[int, PrivacyError]:
    """Return an error for each ledger entry that any site declines. If all are, raise one."""
    own = counts(no=[_in_own_slot(gate, entry in own_declined) for entry in range(entries)])
    try:
        verdicts = gate.poll("the verdicts", own)["no"]
    except PrivacyError:  # another member has declined, and has left already
        if refusal:
            raise refusal from None
        raise
    declined = {}
    for entry in np.flatnonzero(verdicts.any(axis=1)).tolist():
        if refusal and verdicts[entry, gate.position]:
            declined[entry] = refusal
            continue
        who = listed([name for name, no in zip(gate.names, verdicts[entry], strict=True) if no])
        hint = f"ask {who}, whose screen says what would be revealed and what to do"
        declined[entry] = PrivacyError(f"{who} declined this run", hint)
        declined[entry].as_secondhand()
    if len(declined) == entries:
        raise refusal or declined[0]
    return declined
