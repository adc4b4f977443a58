"""What the trees' sums show, with min_count and without, judged from the rows themselves."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from groves import grown, numbers_of, patients, reaching, stored
from hypothesis import given, settings
from hypothesis import strategies as st
from p2p_gnb.privacy.joins import Ballot
from support import ALL_TRAIN, Sites, heard, read_json, run, write

from p2p_gnb import PrivacyError
from p2p_gnb.analyses.trees.levels import Children, Roots
from p2p_gnb.analyses.trees.settings import Settings
from p2p_gnb.analyses.trees.shards import Shards
from p2p_gnb.site.gate import Gate

ROWS = 330
OWNERS = np.digitize(np.arange(ROWS), [230, 290])  # most are one member's


@pytest.fixture
def released(monkeypatch):
    """One member's sums of gradients as they went to the ring, each with its nodes."""
    found, real, add_up = [], Gate._add_exactly, Shards.add_up

    def noting(rows, nodes):
        (histograms := add_up(rows, nodes).view(Noted)).nodes = nodes
        return histograms

    def recording(gate, name, statistics, tallier):
        if isinstance(level := statistics[0], Roots | Children) and gate._members.leads:
            found.append((level, level.own(False).nodes))
        return real(gate, name, statistics, tallier)

    monkeypatch.setattr(Shards, "add_up", noting)
    monkeypatch.setattr(Gate, "_add_exactly", recording)
    return found


class Noted(np.ndarray):
    pass


def families(released, x):
    """Yield the rows in each total of one feature: in a node, and in each of its two children."""
    values, layout, trees = numbers_of(x), released[0][0].bins, iter(stored()["trees"])
    layout.fill(values.T.copy(), bins := np.zeros(values.shape, np.uint8))
    for level, nodes in released:
        if isinstance(level, Roots):
            marks, totals = reaching(tree := next(trees), values), {}
        for (number, node), feature in itertools.product(enumerate(nodes), range(4)):
            cells = number * layout.cells + layout.starts[feature] + bins[:, feature]
            groups, left = level.firsts.searchsorted(cells, "right"), node - 1 + node % 2
            pair = (left, left + 1) if node else (0,)
            for each in pair:
                totals[each, feature] = [
                    marks[each] & (groups == g) for g in {*groups[marks[each]]}
                ]
            above = totals[tree["left"].index(left), feature] if node else []
            yield above, [total for each in pair for total in totals[each, feature]]


def fewest_shown(totals):
    """The fewest rows, up to 3, whose total is any combination of these, however it is weighted."""
    hidden = np.eye(totals.shape[1]) - np.linalg.pinv(totals, 1e-9) @ totals
    own = hidden.diagonal()
    pairs = np.outer(own, own) - hidden**2 + np.eye(len(own))
    return 1 if own.min() < 1e-9 else 2 if pairs.min() < 1e-9 else 3


def shown(released, privacy, watched):
    x, y, schema = patients(ROWS)
    x["ward"] = x.ward.where(x.ward.isin([*"efg"]), "a")  # so that min_count need move no row
    grown(x, y, schema, OWNERS, {"trees": 6, "min_leaf": 2, "depth": 4}, privacy=privacy)
    return [
        (np.array(above + below)[:, watched(site)], len(below))
        for above, below in families(released, x)
        for site in range(3)
    ]


def test_without_the_guard_a_total_shows_one_row(released):
    assert min(fewest_shown(each) for each, _ in shown(released, {}, OWNERS.__ne__)) == 1


@pytest.mark.parametrize("site_totals", ["hidden", "shared"])
def test_no_totals_of_a_node_and_its_children_combine_to_show_fewer(released, site_totals):
    watched = OWNERS.__eq__ if site_totals == "shared" else OWNERS.__ne__
    found = shown(released, {"min_count": 3, "site_totals": site_totals}, watched)
    # With one group each, the children's totals are those that another feature's split gave.
    divided = [each for each, groups in found if groups > 2]
    assert len(divided) > 100 and {*map(fewest_shown, divided)} == {3}


def test_no_total_covers_fewer_than_min_count_and_the_result_says_so(released, sums):
    found = shown(released, {"min_count": 10}, OWNERS.__ne__)
    people = np.concatenate([each.sum(axis=1) for each, _ in found])
    assert people[people > 0].min() == 10
    names = [
        sent.name
        for sent in sums
        if sent.member == sums[0].member and sent.name.endswith("level 2")
    ]
    assert names == ["counts in level 2", "the thin bins in level 2", "level 2"]
    assert "thin bins of the trees' histograms" in Path("out/peer-1/settings.json").read_text()


@pytest.mark.parametrize("privacy", [{}, {"min_count": 3}])
def test_more_cells_than_were_declared_are_not_sent(monkeypatch, sums, privacy):
    monkeypatch.setattr(Settings, "widest_level", lambda *_: 2)
    with pytest.raises(PrivacyError, match="a sum of level with more than 7 numbers"):
        grown(*patients(900), privacy=privacy)
    assert len({sent.name for sent in sums if "level" in sent.name}) == 1  # which says who failed


def test_a_cell_of_few_values_is_never_divided(sums):
    x, y, schema = patients(900)
    grown(x, y, schema, model={"trees": 1, "bins": 255}, privacy={"min_count": 200})
    rounds = {sent.name: sent.total[0] for sent in sums if "counts for bins" in sent.name}
    assert len(rounds) > 1 and max(map(len, rounds.values())) < 170  # just the zeros of `dose`
    sums.clear()
    grown(np.repeat(np.arange(8) / 7, 5)[:, None], y[:40], model={"trees": 1})
    assert {sent.name for sent in sums if "for bins" in sent.name} == {"counts for bins 1"}


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 2), st.integers(2, 6))
def test_a_ballot_leaves_every_member_safe_groups_or_a_whole_line(seed, sides, least):
    rng = np.random.default_rng(seed)
    lines = np.repeat(np.arange(5) * 3, rng.integers(1, 12, 5))
    people = rng.poisson(rng.exponential(3, (3, 1, len(lines))), (3, sides, len(lines)))
    ballot, others = Ballot(people.sum(axis=0), lines, least), people.sum(axis=0) - people
    kept = ballot.outcome(sum(ballot.vetoes(each).astype(int) for each in others))
    firsts = np.flatnonzero(kept)
    assert kept[np.unique(lines, return_index=True)[1]].all()
    is_whole = np.bincount(lines[firsts])[lines[firsts]] == 1
    shows = np.add.reduceat(others.min(axis=1), firsts, axis=1)
    assert ((shows == 0) | (shows >= least) | is_whole).all()


def test_a_ballot_joins_nothing_that_is_safe():
    people, lines = np.array([[9, 0, 6, 7, 8, 3], [6, 5, 6, 9, 9, 3]]), np.array([0, 0, 0, 1, 1, 1])
    ballot = Ballot(people, lines, 4)
    assert ballot.outcome(ballot.vetoes(people)).tolist() == [True] * 5 + [False]


@pytest.mark.parametrize("privacy", [{}, {"min_count": 1}, {"min_count": 3}])
def test_a_run_without_the_guard_warns_before_it_joins(privacy):
    with heard() as said:
        grown(*patients(300), model={"trees": 1}, privacy=privacy)
    before = itertools.takewhile(lambda text: "has begun" not in text, said)
    assert any("many bins have one row" in text for text in before) == (privacy != {"min_count": 3})
    report = Path("out/peer-1/report.html").read_text()
    assert ("Bins are then joined" in report) == (privacy == {"min_count": 3})


def test_check_says_what_histograms_show_and_no_result_holds_one():
    sites = Sites(*"abc", settings=ALL_TRAIN + "model: {kind: trees, trees: 2}\n")
    said = " ".join(run(*sites.node("a", command="check")).stdout.split())
    assert "show the members that person's outcome" in said and "less its child" not in said
    write("peers.yaml", sites.text + "privacy: {min_count: 5}")
    said = " ".join(run(*sites.node("a", command="check")).stdout.split())
    assert "bins have one row" not in said and "less its child" in said
    grown(*patients(300))
    assert " ".join(stored()["trees"][0]) == "output feature split gaps left value rows gain"
    signed = {*read_json("out/peer-1/receipt.json")["digests"]}
    assert signed == {"model.json", "metrics.json", "settings.json"}
    assert max(path.stat().st_size for path in Path("out").rglob("*")) < 60_000
