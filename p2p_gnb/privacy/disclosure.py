"""What a run releases, to whom, and under which guarantee, in plain words."""

from collections.abc import Iterator, Mapping, Sequence

from p2p_gnb.federation.settings import Privacy
from p2p_gnb.stats.release import Release
from p2p_gnb.text import listed, quoted


def describe(
    releases: Mapping[str, Sequence[Release]],
    outcomes: Sequence[str],
    folds: bool,
    privacy: Privacy,
    members: Sequence[str],
) -> Iterator[str]:
    """`releases` are by the name of their analysis, and `outcomes` are the columns explained."""
    opening = f"The members ({listed(members)}) learn totals over all of them"
    opening += ", for each fold" * folds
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
    yield "No row leaves its site. Relays and outsiders cannot read the totals."
    if len(members) == 2:
        yield "With two members, each can subtract its own part and see the other's."
    else:
        yield "A site's own part stays hidden unless all the other members pool what they know."
    if privacy.epsilon:
        yield (
            f"Noise makes all of this differentially private for each row, with epsilon "
            f"{privacy.epsilon:g} and delta {privacy.delta:g}, against any one member and anyone "
            "who is shown the results. Every figure and count is therefore approximate."
        )
        return
    no_guarantee = "The totals are exact, so there is no formal guarantee for individuals"
    if privacy.min_count:
        stopped = "The run" if "" in totals else "An analysis"
        thin = f"a mean over fewer than {privacy.min_count} rows"
        yield f"{no_guarantee}. {stopped} stops before sending {thin}."
    else:
        yield f"{no_guarantee}, and nothing stops a mean over one or two rows from being released."
    if len(outcomes) > 1:
        yield (
            f"The analyses of {listed([*map(quoted, outcomes)])} each use the rows that have that "
            "outcome. The difference of their totals shows the rows that have one and lack "
            "another, however few, and even if they are all one site's."
        )
