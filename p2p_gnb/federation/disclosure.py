"""What a run releases, to whom, and under which guarantee, in plain words."""

from collections.abc import Sequence

from p2p_gnb.federation.terms import Federation
from p2p_gnb.text import listed


def describe(federation: Federation, members: Sequence[str]) -> list[str]:
    schema, privacy = federation.schema, federation.privacy
    totals = ["the number of rows in each class"]
    totals += ["each class's count, mean and variance of each number"] * bool(schema.numeric)
    totals += ["how often each category occurs in each class"] * bool(schema.categorical)
    totals += [
        "each round's loss, and its gradient and curvature or averaged model"
    ] * federation.is_iterative
    totals += [
        "counts and histograms of the model's results on test rows"
    ] * federation.releases_metrics
    each_fold = ", for each fold" if federation.evaluation.folds else ""
    lines = [
        f"The members ({listed(members)}) learn totals over all of them{each_fold}: "
        f"{'; '.join(totals)}.",
        "No row leaves its site. Relays and outsiders cannot read the totals.",
        "With two members, each can subtract its own part and see the other's."
        if len(members) == 2
        else "A site's own part stays hidden unless all the other members pool what they know.",
    ]
    if privacy.epsilon:
        guarantee = (
            f"Noise makes all of this differentially private for each row, with epsilon "
            f"{privacy.epsilon:g} and delta {privacy.delta:g}, against any one member and anyone "
            "who is shown the results. Every figure and count is therefore approximate."
        )
    elif privacy.min_count:
        guarantee = (
            "The totals are exact, so there is no formal guarantee for individuals. The run stops "
            f"before sending a mean over fewer than {privacy.min_count} rows."
        )
    else:
        guarantee = (
            "The totals are exact, so there is no formal guarantee for individuals, and nothing "
            "stops a mean over one or two rows from being released."
        )
    return [*lines, guarantee]
