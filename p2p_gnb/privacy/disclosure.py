"""What a run releases, to whom, and under which protection, in a few plain sentences."""

from collections.abc import Iterator, Mapping, Sequence

from p2p_gnb.config.schema import Schema, where_clause
from p2p_gnb.config.settings import Evaluation, Privacy
from p2p_gnb.stats.release import Release
from p2p_gnb.util.text import listed, quoted

_ALONE = "has a class, a category or values of a column"


def describe_totals(
    releases: Mapping[str, Sequence[Release]], members: Sequence[str], parts: Evaluation | None
) -> Iterator[str]:
    """Say which totals the members learn from each analysis's `releases`, naming each total once.

    `parts` is the evaluation, if its folds or its holdout have totals of their own.
    """
    start = f"The members ({listed(members)}) learn totals over all their rows"
    if parts:
        start += ", and at each site" if parts.by_site else ", and for each fold or holdout"
    said: list[str] = []
    for name, declared in releases.items():
        phrases = dict.fromkeys(phrase for release in declared for phrase in release.reveals)
        new = [phrase for phrase in phrases if phrase not in said]
        if new and said:
            yield f"For {name}, they also learn: {'; '.join(new)}."
        elif new:
            lead = f"{start}. For {name}, those are" if name else start
            yield f"{lead}: {'; '.join(new)}."
        said += new


def describe_subgroups(schemas: Mapping[str, Schema]) -> Iterator[str]:
    """Say which rows the totals are over, for each analysis that has a `where` of its own."""
    for name, schema in schemas.items():
        if schema.conditions:
            start = f"For {name}, the totals" if name else "The totals"
            yield f"{start} are over only the rows{where_clause(schema.conditions)}."


def describe_counts(schema: Schema, privacy: Privacy) -> str:
    """Say what the members learn from the counts and polls that open a run."""
    if privacy.epsilon:
        return "They also learn who questions or declines the run, or cannot work out a sum."
    learnt = []
    if privacy.is_guarded:
        learnt.append("how many people are in each small cell or bin")
        learnt.append("how many rows are left out, in all and from any small class")
    learnt += [
        "how many sites have each category, miss values, or vary in a numeric column",
        "how often each numeric column is 0, 1 or 2, which may be codes",
        "whether a column looks unusual at some site, and from their other totals perhaps at which",
        "which sites have changed only a few rows since an earlier run, or decline this one",
    ]
    if schema.where:
        learnt.append("how many rows each condition of `where` removed")
    if schema.subgroups:
        learnt.append("how many sites have rows in each subgroup, or between subgroups")
    if schema.id:
        learnt.append(f"roughly the most rows that one {quoted(schema.id.name)} has, but no id")
    return f"To check the run, they also learn these counts, even if 1 or 2: {'; '.join(learnt)}."


def describe_masking(
    privacy: Privacy, members: int, exposures: Sequence[str], alone: str = _ALONE
) -> str:
    """Say how far the masks hide a site's own part, given any `exposures` that a run found."""
    start = "Relays and outsiders cannot read the totals."
    if members == 2:
        return f"{start} With two members, each can subtract its own part and see the other's."
    if privacy.shares_site_totals:
        return f"{start} The members have agreed that they may learn each site's own totals."
    if exposures:
        return f"{start} Not every site's own part is hidden: {'; '.join(exposures)}."
    return (
        f"{start} Apart from what is listed above, a site's own part is masked, unless all the "
        f"other members pool what they know, or that site alone {alone}."
    )


def describe_protection(
    releases: Sequence[Release], schema: Schema, privacy: Privacy
) -> Iterator[str]:
    """Say how single people are protected: by noise, by `min_count`, or not at all."""
    if privacy.epsilon:
        yield (
            "No row leaves its site. Noise makes every total differentially private for each row, "
            f"with epsilon {privacy.epsilon:g} and delta {privacy.delta:g}, against any one member "
            "and anyone who is shown the shared results, whose every figure and count is therefore "
            "approximate. What a site's own report marks as known only there is exact, and is not "
            "covered."
        )
        if schema.id:
            yield "Epsilon counts rows, so someone with several is less protected than it says."
        return
    if not privacy.is_guarded:
        yield from dict.fromkeys(release.shows for release in releases if release.shows)
        yield (
            "No row leaves its site, but the guard is off: a total, or the difference of two, may "
            "be over one or two rows, and the results show small counts. There is no formal "
            "guarantee for individuals."
        )
        return
    whose = (
        "at any one site" if privacy.shares_site_totals else "(even after a site subtracts its own)"
    )
    beyond = "when several totals are combined, in a pair of categories, or over many rounds"
    if schema.where or schema.subgroups or any(column.formula for column in schema.with_label):
        beyond += ", and a condition or a formula can be written to single someone out"
    yield (
        f"No row leaves its site, and no value is summed over fewer than {privacy.least} people "
        f"{whose}: such rows are left out, or the analysis is refused. That is no formal "
        f"guarantee. Smaller groups can still show {beyond}."
    )


def describe_custom_sums(privacy: Privacy, members: Sequence[str]) -> list[str]:
    return [
        f"The members ({listed(members)}) learn the total of every array that their programs give "
        "to `sum` or `average`, and of the weights.",
        "These sums are masked but not guarded: min_count, noise and the ledger's comparison of "
        "runs do not apply. A total can show one person, and gradients or weights can give rows "
        "away, so read the program before you run it.",
        "One other member sees each array's shape and type, and a digest of any frame's labels, "
        "against which it can test a guess. If those differ between members, all peers are told.",
        describe_masking(
            privacy, len(members), (), "has a value that is not zero, or has any weight"
        ),
    ]
