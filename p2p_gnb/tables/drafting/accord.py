"""Whether the sites of a draft spell a column's values alike."""

import difflib
from itertools import combinations

from p2p_gnb.tables.drafting.profile import Profile
from p2p_gnb.tables.drafting.verdict import Note
from p2p_gnb.tables.spellings import code
from p2p_gnb.text import listed, quoted

Spellings = dict[str, str]

_COMPARED = 50  # values of a column; comparing costs their square


def discord(profile: Profile, is_label: bool) -> Note | None:
    """A feature that is constant at a site, such as its country, is expected to differ."""
    sites = {site: own for site, own in profile.sites.items() if len(own) > (not is_label)}
    first = next(iter(sites.values()), {})
    if sites and (found := _strangers(sites) or _look_alikes(sites)):
        text = (
            f"{found}. If they mean the same, write a schema that lists each "
            f"{'class' if is_label else 'category'} with its spellings"
        )
        return Note(f"the sites may spell {quoted(profile.name)} differently: {text}", "", True)
    for site, own in sites.items():
        if unlike := [key for key in own if key in first and code(own[key]) != code(first[key])]:
            pair = f"{quoted(own[unlike[0]])} in {site} is taken for {quoted(first[unlike[0]])}"
            return Note(f"the sites spell {quoted(profile.name)} differently: {pair}", "", True)
    return None


def _strangers(sites: dict[str, Spellings]) -> str:
    """Name a site that shares no value with the first, even by way of others."""
    (first, values), *_ = sites.items()
    shared, apart = {*values}, dict(sites)
    while linked := [site for site, own in apart.items() if shared & own.keys()]:
        shared.update(*(apart.pop(site) for site in linked))
    return next(
        (
            f"{first} has {_some(values)}, and {site} only {_some(own)}"
            for site, own in apart.items()
        ),
        "",
    )


def _look_alikes(sites: dict[str, Spellings]) -> str:
    """Name two values that no site has both of, where one is short for the other or nearly it."""
    holders: dict[str, list[str]] = {}
    for site, own in sites.items():
        for key in own:
            holders.setdefault(key, []).append(site)
    words = [key for key in holders if not any(map(str.isdigit, key))][:_COMPARED]
    for one, other in combinations(sorted(words, key=len), 2):
        if not {*holders[one]} & {*holders[other]} and (
            other.startswith(one) or difflib.SequenceMatcher(None, one, other).ratio() > 0.85
        ):
            a, b = holders[one][0], holders[other][0]
            return f"{a} has {quoted(sites[a][one])}, and {b} {quoted(sites[b][other])}"
    return ""


def _some(own: Spellings) -> str:
    return listed([*map(quoted, own.values())], 4)
