"""Absent peers, restarts and relays, one story at a time on the simulated network."""

import os

import pytest
from simulation import SHAPE, TIMEOUT_S, Network, federation_of

from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol import masks
from p2p_gnb.ring.protocol.records import Lap, Proposal, Total
from p2p_gnb.ring.protocol.signer import Begin, Note
from p2p_gnb.sodium import derive, unseal


def until_first_total(ring):
    ring.think_s = 3
    while len(ring.totals) < len(ring.federation.sites):
        ring.settle(0.1 if ring.totals else 1)


def test_a_quorum_waits_out_the_timeout_and_then_skips_the_gaps(tmp_path):
    ring = Network(tmp_path, federation_of("abcde", quorum=3))
    ring.start(*"bde")
    ring.settle(TIMEOUT_S - 1)
    assert not ring.totals
    ring.settle()
    ring.assert_all_finished("bde")


def test_a_quorum_goes_on_without_a_peer_that_said_hello_and_died(tmp_path):
    ring = Network(tmp_path, federation_of("abcde", quorum=3))
    ring.start(*"abcd")
    ring.after(5, ring.kill, "a")
    ring.after(10, ring.start, "e")
    ring.settle()
    ring.assert_all_finished("bcde")


def test_fewer_than_a_quorum_never_sum(tmp_path):
    ring = Network(tmp_path, federation_of("abcde", quorum=3))
    ring.start(*"bd")
    ring.settle()
    assert not ring.totals and "for a, c and e" in ring.ended["b"].message


def test_a_latecomer_is_told_that_the_run_went_ahead(tmp_path):
    ring = Network(tmp_path, federation_of("abcd", quorum=3))
    ring.think_s = 20
    ring.start(*"acd")
    ring.after(TIMEOUT_S + 2, ring.start, "b")
    ring.settle()
    ring.assert_all_finished("acd")
    assert ring.ended["b"].message == "the run went ahead without b, among a, c and d"


@pytest.mark.parametrize("lost", "ace")
def test_a_member_lost_for_good_is_named_by_all(tmp_path, lost):
    ring = Network(tmp_path, federation_of("abcde"))
    ring.start()
    ring.running[lost].contribute = lambda roster: None
    ring.after(1, ring.kill, lost)
    ring.settle()
    assert len(ring.ended) == 4
    assert all(f"for {lost} to add to" in error.message for error in ring.ended.values())


@pytest.mark.parametrize("fate", ["journal lost", "rows changed"])
def test_a_member_that_cannot_resume_makes_all_start_a_new_run(tmp_path, fate):
    ring = Network(tmp_path, federation_of("abc"))
    ring.start()
    until_first_total(ring)
    ring.kill("b")
    if fate == "journal lost":
        (tmp_path / "b").unlink()
    else:
        ring.rows["b"] = b"edited"
    ring.after(1, ring.start, "b")
    ring.settle()
    ring.assert_all_finished()
    assert ring.finished["a"][0].run != ring.totals[0][0].run


def test_runs_back_to_back_are_separate_runs(tmp_path):
    ring = Network(tmp_path, federation_of("abcd"))
    ring.delay_s, again, kill = 0.5, {*"abcd"}, ring.kill

    def start_again(name):
        kill(name)
        if name in again:
            again.remove(name)
            ring.after(0, ring.start, name)

    ring.kill = start_again
    ring.start()
    ring.settle()
    ring.assert_all_finished()
    assert len({roster.run for roster, _, _ in ring.totals}) == 2 and len(ring.totals) == 16


def test_a_relay_carries_every_lap_and_total_and_can_open_none(tmp_path):
    ring = Network(tmp_path, federation_of("rabc", relays="r", dial_out="abc"))
    ring.start()
    secrets = {name: process.machine._signer.secret for name, process in ring.running.items()}
    ring.settle()
    ring.assert_all_finished()
    assert ring.ended["r"] is None
    seen = ring.seen_by("r")
    (proposal,) = [record for record in seen if isinstance(record.body, Proposal)]
    first = [r.body for r in seen if isinstance(r.body, Lap | Total) and r.body.step == 0]
    context, seats = derive("sum", proposal.digest, bytes(8), b"sum 0", b""), proposal.body.seats

    def opened_by(name):
        shared = [secrets[name].shared_with(seat.run_key) for seat in seats]
        found = [unseal(derive("roster", key), seat.sealed_key) for key in shared for seat in seats]
        keys = [derive("lap", key, context) for key in shared]
        keys += [derive("total", key, context) for key in found if key]
        texts = (unseal(key, body.sealed) for key in keys for body in first)
        return [masks.unpack(text, SHAPE, 3)[0][:2] for text in texts if text]

    assert len(first) == 3 and opened_by("r") == []
    assert ring.expected("abc", 0) in opened_by("b")


def test_the_records_held_do_not_grow_with_a_peer_that_keeps_restarting(tmp_path):
    ring = Network(tmp_path, federation_of("abc"))
    ring.start("a")
    for _ in range(30):
        ring.start("b")
        ring.settle(1)
        ring.kill("b")
        (tmp_path / "b").unlink()
    assert len(ring.running["a"].machine._gossip._stamps) == 2


def test_a_journal_drops_a_torn_entry_and_is_discarded_for_any_other_damage(tmp_path):
    path, entries = (
        tmp_path / "journal",
        [Begin(7, b"s" * 32), Note(b"one", False), Note(b"two", True)],
    )
    Journal(path, 60).write(entries)
    whole = path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert not Journal(path, 60).unfinished
    path.write_bytes(whole[:-3])
    Journal(path, 60).write([Note(b"three", False)])
    assert Journal(path, 60).saved == (entries[0], [entries[1], Note(b"three", False)])
    assert Journal(path, -1).saved == (Begin(7), ())


def test_a_journal_is_flushed_whole_before_it_is_in_place_and_at_each_entry(tmp_path, monkeypatch):
    path, flushed = tmp_path / "journal", []

    def flush(descriptor):
        status = os.fstat(descriptor)
        flushed.append((status.st_ino, status.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", flush)
    journal = Journal(path, 60)
    journal.write([Begin(7, b"s" * 32)])
    file, folder = path.stat(), tmp_path.stat()
    assert flushed == [(file.st_ino, file.st_size, False), (folder.st_ino, folder.st_size, True)]
    journal.write([Note(b"one", False)])
    assert flushed[2:] == [(file.st_ino, path.stat().st_size, True)]
