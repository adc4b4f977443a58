"""Real standing machines, trails, ring machines and journals, on a network that the test steers.

Only the threads of `serve` are left out: `Process` plays their part, with a run of two sums.
"""

import heapq
import itertools
import random
import shutil
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from p2p_gnb.ring.journal import Journal
from p2p_gnb.ring.protocol import vectors
from p2p_gnb.ring.protocol.machine import Machine
from p2p_gnb.ring.protocol.outcomes import Abandoned, Finished, Left, Roster, Summed
from p2p_gnb.ring.protocol.records import Digest, encode
from p2p_gnb.ring.protocol.run import Addend
from p2p_gnb.ring.protocol.vectors import Segment
from p2p_gnb.standing import runner, statements
from p2p_gnb.standing.exchange import UPDATE, Update
from p2p_gnb.standing.machine import StandingMachine
from p2p_gnb.standing.statements import Approval, Completion, Decline, StudyProposal
from p2p_gnb.standing.trail import Trail
from support.simulated_ring import TIMEOUT_S, federation_of, identity_of, numbers

SITES = ("ana", "ben", "cleo", "dev")
SUMS = 2
TICK_S = 1.0


def standing_federation(shape="relay"):
    """Four sites and the analyst stat: dialling out to hub, or on a ring that includes stat."""
    if shape == "relay":
        federation = federation_of([*SITES, "stat", "hub"], ["hub"], [*SITES, "stat"])
    else:
        federation = federation_of([*SITES[:2], "stat", *SITES[2:]])
    peers = [peer._replace(analyst=peer.name == "stat") for peer in federation.peers]
    return federation._replace(peers=tuple(peers))


class Run:
    """One attempt at a study, which is also the endpoint of its channel."""

    def __init__(self, process, study):
        network = process.network
        self.process, self.network, self.study = process, network, study
        self.folder = process.runs_folder / study.id.hex()
        self.folder.mkdir(parents=True, exist_ok=True)
        federation = network.federation._replace(quorum=study.terms.quorum or None)
        self.journal = Journal(self.folder / "journal", float("inf"))
        self.links = []
        self.ring = None
        process.machine.open_run(study, self)
        federation = federation._replace(awaits_all=not process.machine.is_hurried)
        identity, entropy = identity_of(process.name), network.random.randbytes
        self.ring = Machine(federation, identity, network.now, entropy)
        for method, *arguments in self.links:
            getattr(self, method)(*arguments)
        self.ring.start(b"", self.journal.saved, network.now)
        self.roster, self.totals = None, []

    def _pass_on(self, method, *arguments):
        if self.ring:
            getattr(self.ring, method)(*arguments, *[self.network.now] * (method == "receive"))
        else:
            self.links.append((method, *arguments))

    def link_up(self, link, peer):
        self._pass_on("link_up", link, peer)

    def link_down(self, link):
        self._pass_on("link_down", link)

    def receive(self, link, data):
        self._pass_on("receive", link, data)

    def step(self):
        """Step the ring, and return whether it has more to do at once."""
        machine = self.process.machine
        if machine.should_leave:
            return self.close(broke_off=False)
        writes, sends, outcomes, totals = self.ring.step(self.network.now)
        self.journal.write(writes)
        for link, data in sends:
            machine.channels.send(link, data)
        self.journal.keep(totals)
        for outcome in outcomes:
            self.react(outcome)
        return bool(outcomes or totals)

    def react(self, outcome):
        network, name = self.network, self.process.name
        if isinstance(outcome, Roster | Abandoned):
            self.roster, self.totals = outcome if isinstance(outcome, Roster) else None, []
            self.process.machine.set_joined(self.roster is not None)
        elif isinstance(outcome, Summed):
            self.totals.append(numbers(outcome.pieces, len(self.roster.members))[0])
            network.summed[self.study.id].add((self.roster.run, tuple(self.roster.members)))
        elif isinstance(outcome, Finished):
            is_complete = len(outcome.signatures) == len(self.roster.members)
            if is_complete:
                members, own = tuple(self.roster.members), outcome.signatures[name]
                network.say(name, self.study.id, Completion(self.roster.run, members, own, 0, ""))
                network.results[self.study.id][name] = self.totals
            self.close(broke_off=not is_complete, erase=True)
        elif isinstance(outcome, Left):
            self.close(broke_off=True)
        if isinstance(outcome, Roster | Summed):
            network.after(network.random.uniform(0, network.think_s), self.add, self.roster)

    def add(self, roster):
        process, now = self.process, self.network.now
        if not process.is_alive or process.run is not self or self.roster is not roster:
            return
        if len(self.totals) < SUMS:
            value = self.network.value(process.name, self.study.id)
            pieces = vectors.pack([Segment(np.array([value, 0, 0], object), 12)])
            self.ring.add(Addend(f"sum {len(self.totals)}", pieces), now)
        else:
            self.ring.finish((Digest("results", repr(self.totals).encode()),), now)
        process.step()

    def close(self, broke_off, erase=False):
        self.journal.close()
        if erase:
            shutil.rmtree(self.folder)
        self.process.machine.close_run(self.network.now, broke_off)
        self.process.run = None
        return True


class Process:
    """One start of a standing node."""

    def __init__(self, network, name):
        self.network, self.name = network, name
        self.runs_folder = network.folder / name
        trail = network.trails[name]
        self.machine = StandingMachine(network.federation, trail, None, network.random.randbytes)
        self.machine.signed = runner.signed_studies(
            SimpleNamespace(runs_folder=self.runs_folder), trail
        )
        self.run = self.dialled = None
        self.is_alive = True

    def step(self):
        network = self.network
        has_more = self.is_alive
        while has_more:
            has_more = bool(self.run and self.run.step())
            sends = self.machine.step(network.now)
            self.machine.news.clear()
            if self.name in network.steps_to_live and sends:
                network.steps_to_live[self.name] -= 1
                if network.steps_to_live[self.name] < 0:
                    network.crash(self, sends)
                    return
            for link, data in sends:
                network.send(self, link, data)
            if self.machine.wanted and not self.run:
                self.run = Run(self, self.machine.wanted)
                has_more = True


class Link:
    """A connection that keeps its order. Its listener learns of a death only by sending."""

    def __init__(self, dialler, listener):
        self.ends = dialler, listener
        self.arrives_at = dict.fromkeys(self.ends, 0.0)
        self.known_to = set(self.ends)
        self.is_up = True


class StandingNetwork:
    def __init__(self, folder, federation, seed=0):
        self.folder, self.federation, self.random = folder, federation, random.Random(seed)
        self.now = 1.8e9
        self.delay_s, self.think_s, self.loss, self.restart_s = 0.05, 0.2, 0, 1
        self.names = [peer.name for peer in federation.peers]
        self.trails = {name: self.new_trail(name) for name in self.names}
        self.running = {}
        self.steps_to_live = {}
        self.crashes = 0
        self.summed = defaultdict(set)  # study -> the id and members of each run that made a sum
        self.results = defaultdict(dict)  # study -> site -> its totals
        self.bytes_sent = 0
        self._events, self._ids = [], itertools.count()
        self.after(0, self._tick)

    def new_trail(self, name):
        trail = Trail(":memory:", self.federation, identity_of(name))
        trail.path = self.folder / f"{name}.db"
        return trail

    def value(self, name, study_id):
        return int.from_bytes(study_id[:3]) * (1 + SITES.index(name))

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self._events, (self.now + delay_s, next(self._ids), action, arguments))

    def wait(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._events[0][0] <= end and not until():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def start(self, *names):
        for name in names or self.names:
            if name not in self.running:
                self.running[name] = Process(self, name)
        self.after(0, self._redial)

    def kill(self, name):
        if process := self.running.pop(name, None):
            process.is_alive = False
            if process.run:
                process.run.journal.close()

    def crash(self, process, sends):
        """Die after some of a step's sends, and start again after `restart_s`."""
        del self.steps_to_live[process.name]
        self.crashes += 1
        for link, data in sends[: self.random.randint(0, len(sends))]:
            self.send(process, link, data)
        self.kill(process.name)
        self.after(self.restart_s, self.start, process.name)

    def _tick(self):
        self._redial()
        for process in list(self.running.values()):
            process.step()
        self.after(TICK_S, self._tick)

    def _redial(self):
        for name, process in list(self.running.items()):
            peer = self.federation.peer_with(identity_of(name).public_key)
            order = [other.name for other in self.federation.dial_order(peer)]
            target = next((self.running[other] for other in order if other in self.running), None)
            link = process.dialled
            if not process.is_alive or (link and link.ends[1] is target):
                continue
            if link:
                link.is_up = False
                self._forget(process, link)
            link = process.dialled = target and Link(process, target)
            if link:
                process.machine.link_up(link, target.name)
                target.machine.link_up(link, name)
                process.step()
                target.step()

    def _forget(self, process, link):
        if process in link.known_to and process.is_alive:
            link.known_to.remove(process)
            process.machine.link_down(link)
            self.after(0, process.step)

    def send(self, sender, link, data):
        (receiver,) = (end for end in link.ends if end is not sender)
        self.bytes_sent += len(data)
        if not (link.is_up and receiver.is_alive):
            self.after(0, self._forget, sender, link)
        elif self.random.random() >= self.loss:
            earliest = self.now + self.random.uniform(0, self.delay_s)
            link.arrives_at[receiver] = max(link.arrives_at[receiver] + 1e-5, earliest)
            self.after(link.arrives_at[receiver] - self.now, self._deliver, receiver, link, data)

    def _deliver(self, receiver, link, data):
        if receiver.is_alive and receiver in link.known_to:
            receiver.machine.receive(link, data)
            receiver.step()

    def inject(self, name, *raws):
        """Hand statements to a peer over its link, as a neighbour could."""
        process = self.running[name]
        self._deliver(process, process.dialled, UPDATE + encode(Update(raws)))

    # What the commands do.

    def say(self, name, study_id, body):
        self.trails[name].say(study_id, body, self.now)
        if process := self.running.get(name):
            process.machine.send_own_statements()
            self.after(0, process.step)

    def proposal(self, title, quorum=0):
        peers = statements.listed_peers(self.federation.peers)
        return StudyProposal(peers, title, 0, "", quorum, 0, b"schema: {}", ())

    def propose(self, name, title, quorum=0):
        proposal = self.proposal(title, quorum)
        study_id = statements.study_id(identity_of(name).public_key, proposal)
        self.say(name, study_id, proposal)
        return study_id

    def answer(self, name, study_id, body, delay_s=0.0):
        """Give an answer as soon as the site has heard of the study, and `delay_s` has passed."""
        if delay_s or self.trails[name].study(study_id) is None:
            self.after(delay_s or 0.1, self.answer, name, study_id, body)
        else:
            self.say(name, study_id, body)

    def approve(self, study_id, names=SITES, within_s=1.0):
        for name in names:
            self.answer(name, study_id, Approval(False), self.random.uniform(0, within_s))

    def decline(self, study_id, name):
        self.answer(name, study_id, Decline("no"), self.random.uniform(0, 1))

    # What must hold.

    def finish(self, *study_ids, members=SITES, longest_s=60 * TIMEOUT_S):
        """Wait for these studies. Each must finish once, with the right totals."""
        self.wait(longest_s, lambda: all(len(self.results[s]) == len(members) for s in study_ids))
        self.wait(12)
        for study_id in study_ids:
            totals = [sum(self.value(name, study_id) for name in members)] * SUMS
            assert self.results[study_id] == dict.fromkeys(members, totals)
            for name in self.running:
                completions = self.trails[name].study(study_id).said(Completion)
                assert set(completions) == set(members)
                assert len({completion.run for completion in completions.values()}) == 1
        assert not any(process.run for process in self.running.values())
        assert len({frozenset(self.trails[name].shared_keys()) for name in self.running}) == 1

    def assert_only_ran(self, *study_ids):
        """Each of these studies made sums in one run alone, and no other study made any."""
        runs = {study_id: len(runs) for study_id, runs in self.summed.items() if runs}
        assert runs == dict.fromkeys(study_ids, 1)


def random_history(folder, seed):
    """Three studies at once, one declined and one never approved, amid crashes and absences."""
    shape = ("relay", "ring")[seed % 2]
    network = StandingNetwork(folder, standing_federation(shape), seed)
    draw = network.random
    network.delay_s, network.think_s = draw.choice([0.01, 0.3]), draw.choice([0.01, 1])
    network.restart_s = draw.choice([0.1, 3, 15])
    network.loss = draw.choice([0, 0, 0.02])
    for name in network.names:
        network.after(draw.uniform(0, 2), network.start, name)
    network.wait(2)
    for name in draw.sample(network.names, draw.randint(1, 3)):
        network.steps_to_live[name] = draw.randrange(draw.choice([15, 60, 120]))
    proposers = draw.choices([*SITES, "stat"], k=5)
    *approved, declined, ignored = (network.propose(p, f"{i}") for i, p in enumerate(proposers))
    for study_id in approved:
        network.approve(study_id, within_s=draw.choice([0.1, 5]))
    *willing, unwilling = draw.sample(SITES, 4)
    network.approve(declined, willing)
    network.approve(ignored, willing)
    network.decline(declined, unwilling)
    network.wait(3600, lambda: all(len(network.results[s]) == len(SITES) for s in approved))
    network.steps_to_live.clear()
    network.wait(network.restart_s + 30 * bool(network.loss))
    network.finish(*approved)
    network.assert_only_ran(*approved)
    return network
