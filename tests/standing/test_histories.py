"""Every approved study runs once, and no other ever does, whatever happens to the peers."""

import os

import pytest
from support.simulated_ring import TIMEOUT_S, identity_of
from support.simulated_standing import SITES, StandingNetwork, random_history, standing_federation
from system.killing_standing import kill_during_studies

from p2p_gnb.standing import exchange, statements
from p2p_gnb.standing.statements import Approval, Completion, Decline, Hold, HoldCause


@pytest.fixture(params=["relay"])
def network(request, tmp_path):
    network = StandingNetwork(tmp_path, standing_federation(request.param))
    network.start()
    network.wait(2)
    return network


on_both_shapes = pytest.mark.parametrize("network", ["relay", "ring"], indirect=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))
def test_a_random_history(tmp_path, seed):
    random_history(tmp_path, seed)


@on_both_shapes
def test_two_proposals_that_become_ready_at_once_at_different_sites(network):
    network.delay_s = 1
    first, second = network.propose("stat", "one"), network.propose("dev", "two")
    network.approve(first, SITES[1:])
    network.approve(second, SITES[:-1])
    network.wait(10)
    network.say("ana", first, Approval(False))
    network.say("dev", second, Approval(False))
    network.wait(0)
    assert [network.running[name].run.study.id for name in ("ana", "dev")] == [first, second]
    network.finish(first, second, longest_s=TIMEOUT_S)
    network.assert_only_ran(first, second)


@pytest.mark.parametrize("absence_s", [2, 5 * TIMEOUT_S])
@pytest.mark.parametrize("name", ["ana", "dev", "hub", "stat"])
def test_a_peer_that_is_killed_at_any_step(tmp_path, name, absence_s):
    """A short absence resumes the run. After a long one, a run that broke off is made again."""
    stride = 7 if name == "hub" else 1 if absence_s == 2 else 3
    for steps in range(0, 10**6, stride):
        network = StandingNetwork(tmp_path / str(steps), standing_federation(), steps)
        network.start()
        network.wait(2)
        network.restart_s, network.steps_to_live[name] = absence_s, steps
        study = network.propose("stat", "one")
        network.approve(study)
        network.wait(3600, lambda n=network, s=study: len(n.results[s]) == len(SITES))
        network.steps_to_live.clear()
        network.start()
        network.finish(study)
        if absence_s < TIMEOUT_S:
            network.assert_only_ran(study)
        if not network.crashes:
            break
    assert steps > 0


def test_one_refusal_stops_a_study_even_for_a_quorum_and_even_after_an_approval(network):
    study = network.propose("stat", "one", quorum=3)
    network.approve(study, SITES[:3])
    network.wait(TIMEOUT_S / 2)
    network.say("ana", study, Decline("on second thoughts"))
    network.approve(study, ["dev"], within_s=5)
    network.wait(3 * TIMEOUT_S)
    network.assert_only_ran()
    assert "declined by ana" in network.trails["stat"].study(study).state({})


@on_both_shapes
def test_a_quorum_goes_ahead_after_the_timeout_while_a_study_for_all_waits(network):
    for_all, for_three = network.propose("stat", "all"), network.propose("stat", "three", 3)
    three = ("ana", "cleo", "dev")  # On the ring, ben forwards for them.
    network.approve(for_all, three)
    network.approve(for_three, three)
    network.wait(TIMEOUT_S - 1)
    network.assert_only_ran()
    network.finish(for_three, members=three, longest_s=TIMEOUT_S / 2)
    network.approve(for_three, ["ben"])
    network.approve(for_all, ["ben"])
    network.finish(for_all)
    network.assert_only_ran(for_all, for_three)


def test_no_quorum_goes_ahead_of_a_site_whose_ledger_objects(network):
    study = network.propose("stat", "one", quorum=3)
    network.approve(study, SITES[:3])
    network.answer("dev", study, Hold(HoldCause.LEDGER))
    network.wait(3 * TIMEOUT_S)
    network.assert_only_ran()
    network.approve(study, ["dev"])
    network.finish(study)


def test_a_site_that_lost_its_state_gets_the_trail_back_and_runs_nothing_again(
    network, monkeypatch
):
    monkeypatch.setattr(exchange, "BATCH_BYTES", 500)
    studies = [network.propose("stat", title) for title in "abc"]
    for study in studies:
        network.approve(study)
    network.finish(*studies)
    network.kill("ana")
    network.trails["ana"] = network.new_trail("ana")
    network.start("ana")
    network.wait(5, lambda: network.running["ana"].run)
    assert not network.running["ana"].run
    network.finish(*studies)
    network.assert_only_ran(*studies)


@on_both_shapes
def test_a_restart_under_a_clock_that_was_set_back_is_not_taken_for_a_second_node(network):
    network.wait(60)
    network.kill("ben")
    network.start("ben")
    network.wait(1)  # so that its neighbours sign a recent Presence
    network.kill("ana")
    network.start("ana")
    restarted = network.running["ana"].machine
    restarted.step = lambda now, step=restarted.step: step(now - 30)
    study = network.propose("stat", "one")
    network.approve(study)
    network.finish(study, longest_s=TIMEOUT_S)


def test_an_idle_federation_signs_nothing_and_names_a_peer_that_dies(network, monkeypatch):
    study = network.propose("stat", "one")
    network.wait(10)
    with monkeypatch.context() as patch:
        patch.delattr(statements, "sign")
        network.wait(10 * TIMEOUT_S)
    network.kill("cleo")
    network.wait(10)
    state = network.trails["ana"].study(study).state(network.running["ana"].machine.present)
    assert state.endswith("waiting for cleo to connect")


# What must run nothing. In each, three sites have approved, and dev has not.


@pytest.fixture
def pending(network):
    study = network.propose("stat", "one")
    network.approve(study, SITES[:3])
    network.wait(5)
    return study


def signed(name, study, body, time_ms=1):
    return statements.sign(identity_of(name), study, time_ms, body).raw


def assert_ignored(network, *raws):
    held = set(network.trails["ana"].shared_keys())
    for name in SITES:
        network.inject(name, *raws)
    network.wait(2 * TIMEOUT_S)
    network.assert_only_ran()
    assert all(set(trail.shared_keys()) == held for trail in network.trails.values())


def test_a_genuine_approval_that_is_injected_does_run_the_study(network, pending):
    network.inject("ana", signed("dev", pending, Approval(False)))
    network.finish(pending)


def test_an_approval_under_another_key(network, pending):
    dev = identity_of("dev").public_key
    forged = [dev + signed(name, pending, Approval(False))[32:] for name in ("ana", "eve")]
    misplaced = [signed(name, pending, Approval(False)) for name in ("eve", "hub", "stat")]
    assert_ignored(network, *forged, *misplaced)


def test_an_approval_of_another_study_with_its_id_replaced(network, pending):
    other = network.propose("stat", "two")
    network.approve(other, ["dev"])
    network.wait(5)
    (approval,) = network.trails["ana"].of_kind(network.trails["ana"].study(other), Approval)
    assert_ignored(network, approval.raw, approval.raw.replace(other, pending))


@pytest.mark.parametrize("later", [Hold(HoldCause.LEDGER), Decline("no")])
def test_an_earlier_approval_that_arrives_late(network, pending, later):
    network.say("dev", pending, later)
    network.wait(5)
    network.inject("ana", signed("dev", pending, Approval(False), int(1000 * network.now) - 9000))
    network.wait(2 * TIMEOUT_S)
    network.assert_only_ran()


def test_a_proposal_that_was_changed_or_comes_from_the_wrong_peer(network, pending):
    original = network.proposal("one")
    changed = original._replace(text=b"privacy: {min_count: 1}")
    raws = [signed("stat", pending, changed), signed("ana", pending, original)]
    raws.append(signed("stat", pending, original).replace(b"schema", b"scheme"))
    for name, proposal in (
        ("eve", changed),
        ("hub", changed),
        ("stat", changed._replace(peers=changed.peers[1:])),
    ):
        study = statements.study_id(identity_of(name).public_key, proposal)
        raws.append(signed(name, study, proposal))
    assert_ignored(network, *raws)


def test_an_analyst_or_a_relay_cannot_end_what_is_not_its_own(network):
    study = network.propose("ana", "one")
    network.wait(5)
    endings = Decline("no"), Completion(b"", (), b"", 0, "")
    assert_ignored(network, *(signed(n, study, end) for n in ("stat", "hub") for end in endings))


def test_an_edited_trail_approves_nothing_and_is_repaired(network, pending):
    network.kill("dev")
    trail = network.trails["dev"]
    held = set(trail.shared_keys())
    forged = statements.sign(identity_of("ana"), pending, 1, Approval(False))
    trail.add(forged._replace(raw=identity_of("dev").public_key + forged.raw[32:]))
    trail._run("UPDATE statements SET raw = replace(raw, 'schema', 'scheme') WHERE kind = 0")
    network.start("dev")
    network.wait(1)
    assert_ignored(network)
    assert set(trail.shared_keys()) == held
    assert trail.proposal(trail.study(pending)).text == b"schema: {}"


def test_real_processes_that_are_killed():
    kill_during_studies(2, relay=True, seed=0)
