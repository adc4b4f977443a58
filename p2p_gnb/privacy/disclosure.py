"""What a run releases, to whom, and under which guarantee, in plain words."""

from collections.abc import Iterator, Mapping, Sequence

from p2p_gnb.federation.schema import Schema
from p2p_gnb.federation.settings import Evaluation, Privacy
from p2p_gnb.stats.release import Release
from p2p_gnb.text import listed, quoted

_OPENING_WITH_NOISE = (
    "They also learn who questions or declines the run because of an earlier one, and who cannot "
    "work out a sum."
)
_OPENING = (
    "They also learn how many rows are in each class and category, are gaps, or are 0, 1 or 2 in "
    "a number; how many sites have rows, or rows that only some analyses use; enough to guess the "
    "sites' values of a number that no site varies in; who has changed only a few rows since an "
    "earlier run, and how many rows changed in all; and who declines this run, or cannot work out "
    "a sum."
)


def describe(
    releases: Mapping[str, Sequence[Release]],
    outcomes: Sequence[str],
    evaluation: Evaluation,
    privacy: Privacy,
    members: Sequence[str],
    shown: Sequence[str],
) -> Iterator[str]:
    """`releases` are by the name of their analysis, and `outcomes` say whose rows they use.

    `shown` are the ways in which a run has found that a site's own totals can be told.
    """
    opening = f"The members ({listed(members)}) learn totals over all of them"
    if evaluation.cross_validates:
        opening += ", and at each site" if evaluation.by_site else ", for each fold"
    totals = {
        name: "; ".join(phrase for release in declared for phrase in release.reveals)
        for name, declared in releases.items()
    }
    if "" in totals:
        yield f"{opening}: {totals['']}."
    else:
        yield f"{opening}."
        for phrases in dict.fromkeys(totals.values()):
            alike = [name for name in totals if totals[name] == phrases]
            yield f"For {listed(alike, len(alike))}: {phrases}."
    yield _OPENING_WITH_NOISE if privacy.epsilon else _OPENING
    if not privacy.epsilon and "" not in totals:
        yield (
            "They learn whether some site seems to differ in a column. That names no site, but "
            "their other totals may point to one."
        )
    yield "No row leaves its site. Relays and outsiders cannot read the totals."
    yield _of_sites(privacy, len(members), shown, "has a class, a category or values of a column")
    if privacy.epsilon:
        yield (
            f"Noise makes all of this differentially private for each row, with epsilon "
            f"{privacy.epsilon:g} and delta {privacy.delta:g}, against any one member and anyone "
            "who is shown the shared results, whose every figure and count is therefore "
            "approximate. What a site's own report marks as known only there is exact, and is "
            "not covered."
        )
        return
    shows = (release.shows for declared in releases.values() for release in declared)
    yield from dict.fromkeys(each[privacy.hides_one_person] for each in shows if each)
    no_guarantee = "Without epsilon there is no formal guarantee for individuals"
    if least := privacy.min_count:
        whose = "at any one site" if privacy.shares_site_totals else "besides any member's own"
        yield (
            f"{no_guarantee}. Counts of people go first, however small, among them any "
            "classifier's test rows in each narrow range of scores. Then no value is summed "
            f"over fewer than {least} rows {whose}: thin categories, gaps and bins are merged, and "
            "a thin class is refused. Fewer can still show in several totals combined, in a pair "
            "of categories, or over many rounds."
        )
        return
    yield f"{no_guarantee}, and nothing stops a total over one or two rows from being released."
    if len(outcomes) > 1:
        yield (
            f"The analyses of {listed(outcomes)} may use different rows, since values can be "
            "missing. The difference of their totals shows the rows that one uses and another "
            "does not, however few, and even if they are all one site's."
        )


def of_custom_sums(privacy: Privacy, members: Sequence[str]) -> list[str]:
    return [
        f"The members ({listed(members)}) learn the total of every array that their programs give "
        "to `sum` or `average`, and of the weights.",
        "These sums are masked but not guarded: min_count, noise and the ledger's comparison of "
        "runs do not apply. A total can show one person, and gradients or weights can give rows "
        "away, so read the program before you run it.",
        "One other member sees each array's shape and type, and a digest of any frame's labels, "
        "against which it can test a guess. If those differ between members, all peers are told.",
        "Relays and outsiders cannot read the totals.",
        _of_sites(privacy, len(members), (), "has a value that is not zero, or has any weight"),
    ]


def of_refits(names: Sequence[str]) -> Iterator[str]:
    """`names` are the analyses that are fitted on every row, and again without the holdout."""
    if names:
        whose = f"of {listed(names)}" if any(names) else "of the fit"
        yield (
            f"The totals {whose} are summed over every row, and again without the rows that are "
            "held out. Their difference gives the totals of those rows."
        )


def of_rows(schema: Schema, privacy: Privacy) -> Iterator[str]:
    """What `where`, formulas and `id` add."""
    if not privacy.epsilon and (schema.where or any(c.formula for c in schema.with_label)):
        yield "A condition or a formula can be written to single someone out, past every guard."
    if schema.where and privacy.epsilon:
        yield "How many rows each condition of `where` removed is not sent."
    elif schema.where:
        least = privacy.min_count
        yield (
            "The members learn how many rows there are in all, and how many each condition of "
            "`where` removed, however few."
            + (
                f" The reports show no such count below {least}."
                if privacy.hides_one_person
                else ""
            )
        )
    if schema.id:
        yield (
            f"No value of {quoted(schema.id.name)} is sent"
            + ("" if privacy.epsilon else ", but the members learn at how many sites one repeats")
            + ". It keeps a person's rows in one fold, but min_count and epsilon count rows, not "
            "people. Someone with several rows is less protected than they say."
        )


def _of_sites(privacy: Privacy, members: int, shown: Sequence[str], alone: str) -> str:
    if members == 2:
        return "With two members, each can subtract its own part and see the other's."
    if privacy.shares_site_totals:
        return "The members have agreed that they may learn each site's own totals."
    if shown:
        return f"Not every site's own part is hidden: {'; '.join(shown)}."
    return (
        "A site's own part is masked, unless all the other members pool what they know. It shows "
        f"wherever that site alone {alone}."
    )
