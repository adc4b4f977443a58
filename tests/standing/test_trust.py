"""What `--trust` covers, given the studies that a site has approved."""

from contextlib import closing

import pytest
from support.commands import config_of
from support.simulated_ring import identity_of
from support.simulated_standing import standing_federation

from p2p_gnb.standing import review, study_file
from p2p_gnb.standing.client import Client
from p2p_gnb.standing.statements import Approval
from p2p_gnb.standing.trust import Footprint, Precedents

FEDERATION = standing_federation()
BOUNDS = "bounds: [0, 9]"
NOISY = f"[{{name: a, {BOUNDS}}}, {{name: b, {BOUNDS}}}]"


def study(features="[a, b]", schema="", rest=""):
    return f"schema: {{label: y, classes: [0, 1], features: {features}, {schema}}}\n{rest}"


def noisy(privacy, features=NOISY):
    return study(features, rest=f"privacy: {{{privacy}}}")


@pytest.fixture
def site(tmp_path):
    with closing(Client(FEDERATION, identity_of("ana"), tmp_path)) as client:
        yield client


def proposal(text):
    return study_file.from_config(config_of(text), FEDERATION, "study", text)


def approve(site, *texts):
    for text in texts:
        proposed = site.propose(proposal(text))
        site.approve(proposed, ())
    return site.find(proposed.name)


def obstacle(site, text):
    footprint = Footprint.of(*study_file.read(proposal(text), FEDERATION))
    return Precedents(site.trail, b"").why_not_covered(footprint)


@pytest.mark.parametrize(
    ("approved", "proposed", "reason"),
    [
        (study(), study("[a]", "where: [b > 1]", "model: {kind: logistic}"), ""),
        (study(), study("[{name: c, formula: a * b}]", "", "privacy: {min_count: 9}"), ""),
        (study(), study("[a, c]"), 'it reads "c"'),
        (study(), study("[b, A]"), 'it reads "A"'),
        (study(), study("[{name: a, aliases: [hiv]}]"), 'it reads "hiv"'),
        (study(), study("[{name: c, formula: a + hiv}]"), 'it reads "hiv"'),
        (study(), study(schema="where: [hiv > 0]"), 'it reads "hiv"'),
        (study(), study(schema="id: hiv"), 'it reads "hiv"'),
        (study(schema="id: n"), study(schema="id: n, where: [n > 5]"), 'it reads "n"'),
        (study(schema="id: n"), study(), "no longer told apart by n"),
        (study(rest="privacy: {min_count: 5}"), study(), "min_count falls from 5 to 3"),
        (study(), study(rest="privacy: {site_totals: shared}"), "each site's own totals"),
        (study(), study(rest="quorum: 3"), "the quorum falls from all to 3"),
        (study(rest="quorum: 3"), study(rest="quorum: 3\ntimeout: 1s"), "waits for 1s, not 1m"),
        (study(), noisy("epsilon: 100, budget: 900"), "takes the place of min_count 3"),
        (noisy("epsilon: 1, budget: 5"), noisy("epsilon: 0.5, budget: 5"), ""),
        (noisy("epsilon: 1, budget: 5"), noisy("epsilon: 2, budget: 5"), "epsilon rises"),
        (noisy("epsilon: 1, budget: 5"), noisy("epsilon: 1, budget: 6"), "budget of 5"),
        (noisy("epsilon: 1, budget: 5"), noisy("epsilon: 1, budget: 5, delta: 0.01"), "delta"),
        (noisy("epsilon: 1"), noisy("epsilon: 0.5"), "there is no `budget`"),
        (noisy("epsilon: 1"), noisy("epsilon: 1, budget: 1e6"), "or a single run"),
        (noisy("epsilon: 1"), study(), "no longer get noise"),
        (
            study(rest="privacy: {min_count: 1}"),
            study(rest="privacy: {min_count: 1}\nmodel: {kind: trees, splits: pooled}"),
            "shows single people in a new way",
        ),
    ],
)
def test_a_revision_of_one_approved_study(site, approved, proposed, reason):
    assert "nobody here" in obstacle(site, approved)
    approve(site, approved)
    found = obstacle(site, proposed)
    assert reason in found and bool(found) == bool(reason)


def test_a_column_that_was_approved_only_with_noise_is_not_read_without(site):
    approve(site, noisy("epsilon: 1"), study("[a, c]"))
    assert obstacle(site, study("[a]")) == ""
    assert '"b" had more protection' in obstacle(site, study("[a, b]"))


def test_an_approval_counts_no_more_once_it_is_taken_back_or_the_peers_change(site, tmp_path):
    regretted = approve(site, study("[a]"), study("[a, b]"))
    trusted = site.propose(proposal(study("[b]")))
    Footprint.of(*site.plan_of(trusted)).record(site.trail, trusted.id, is_personal=False)
    site.trail.say(trusted.id, Approval(is_automatic=True), 0)
    site.decline(regretted, "on second thoughts")
    assert obstacle(site, study("[a]")) == "" and 'it reads "b"' in obstacle(site, study("[b]"))
    fewer = FEDERATION._replace(peers=FEDERATION.peers[:3] + FEDERATION.peers[4:])
    with closing(Client(fewer, identity_of("ana"), tmp_path)) as later:
        assert "nobody here" in obstacle(later, study("[a]"))
        states = [later.state_of(each) for each in later.studies()]
        assert states[0].startswith("lapsed") and states[1].startswith("withdrawn")
        assert not later.trail.shared_keys()


def test_a_review_shows_all_that_is_new_and_little_else(site):
    def shown(text, in_full=False):
        parts = review.describe(site.propose(proposal(text)), site, in_full)
        return "\n".join(line for title, points in parts for line in (title, *points))

    first = study("[a, {name: r, categories: [n, s], ordered: true, missing: [Okafor]}]")
    assert all(text in shown(first) for text in ("Okafor", "var_smoothing", "stat (analyst)"))
    approve(site, first)
    revised = first.replace("n, s", "s, n").replace("[a,", "[a, {name: c, missing: [7]},")
    revised += "quorum: 3"
    text = shown(revised)
    assert "a, c [NEW], r, y" in text and "gains c: {name: c, missing: [7]}" in text
    assert "in a new order: [s, n]" in text and "the quorum falls from all to 3" in text
    assert "categories from [n, s] to {n: [1], s: [2]}" in shown(
        first.replace("[n, s]", "{n: [1], s: [2]}")
    )
    assert "No row leaves" not in text and "No row leaves" in shown(revised, in_full=True)
