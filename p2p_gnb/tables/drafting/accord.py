"""Whether the sites of a draft spell a column's values alike."""

from collections import Counter

from p2p_gnb.tables.drafting.profile import Profile
from p2p_gnb.tables.drafting.verdict import Note
from p2p_gnb.tables.spellings import code, meaning
from p2p_gnb.text import listed, quoted

_EXPECTED_ROWS = 5  # a value that should have been in so many rows is not absent by chance


def discord(profile: Profile, is_label: bool) -> Note | None:
    """A feature that is constant at a site, such as its country, is expected to differ."""
    sites = {site: own for site, own in profile.sites.items() if len(own) > (not is_label)}
    if len(sites) < 2:
        return None
    (first, ours), *others = sites.items()
    strangers = _strangers({site: {*map(meaning, own)} for site, own in sites.items()})
    for site, theirs in others:
        pair = [_missed(a, b, site in strangers) for a, b in [(ours, theirs), (theirs, ours)]]
        if all(pair):
            text = (
                f"the sites may spell {quoted(profile.name)} differently: {first} has {pair[0]} "
                f"where {site} has {pair[1]}. If they mean the same, make the tables agree, or "
                "write a schema that lists each value with its spellings"
            )
            return Note(text, warning=True)
    known = {meaning(text): text for text in ours}
    for site, text in ((site, text) for site, theirs in others for text in theirs):
        if code(text) != code(same := known.get(meaning(text), text)):
            taken = f"{quoted(text)} in {site} is taken for {quoted(same)}"
            return Note(f"the sites spell {quoted(profile.name)} differently: {taken}", "", True)
    return None


def _strangers(sites: dict[str, set[str]]) -> set[str]:
    """Return the sites that share no value with the first, even by way of others."""
    shared, apart = {*next(iter(sites.values()))}, dict(sites)
    while linked := [site for site, own in apart.items() if shared & own]:
        shared.update(*(apart.pop(site) for site in linked))
    return {*apart}


def _missed(own: Counter[str], other: Counter[str], however_rare: bool) -> str:
    """Name the values of one site that another lacks, though it should have some."""
    there, least = {*map(meaning, other)}, _EXPECTED_ROWS * own.total() / other.total()
    absent = [text for text in own if meaning(text) not in there]
    return listed([quoted(text) for text in absent if however_rare or own[text] >= least], 4)
