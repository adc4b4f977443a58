"""A standing federation of real processes on loopback, driven as its users would drive it."""

from contextlib import closing
from pathlib import Path

from p2p_gnb.config.keys import Identity, format_key
from p2p_gnb.config.loader import Config
from p2p_gnb.node.plan import peers_only
from p2p_gnb.standing import study_file
from p2p_gnb.standing.client import Client
from support import forked
from support.commands import free_port, read_json, run, wait_until, write
from support.threaded_nodes import SCHEMA, patients

STUDY = SCHEMA.replace("age, dose, flag", "age, flag") + "\n"


class StandingSites:
    """Sites and the analyst stat. They dial out to the relay hub, or else form a ring."""

    def __init__(self, sites=("ana", "ben", "cleo"), relay=True, settings=""):
        self.sites = sites
        self.names = [*sites, "stat", *["hub"] * relay]
        self.processes = {}
        peers = "peers:\n"
        for name in self.names:
            identity = Identity.generate()
            identity.save(Path(f"{name}.key"))
            entry = f"name: {name}, public_key: {format_key(identity.public_key)}"
            if name == "hub" or not relay:
                entry += f", address: '127.0.0.1:{free_port()}'"
            role = {"hub": ", relay: true", "stat": ", analyst: true"}.get(name, "")
            peers += f"  - {{{entry}{role}}}\n"
        self.peers = peers
        write("peers.yaml", peers + settings)
        self.tables = {name: patients(200, seed) for seed, name in enumerate(sites)}
        for name, table in self.tables.items():
            table.to_csv(f"{name}.csv", index=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def options(self, name):
        return ["--key", f"{name}.key", "--state", f"{name}.state"]

    def serve(self, *names, more=(), command=forked.COMMAND):
        """Start these peers, or all. `more` are options for the sites."""
        for name in names or self.names:
            data = ["--data", f"{name}.csv", *more] if name in self.sites else []
            arguments = ["serve", *self.options(name), "--out", name, *data]
            self.processes[name] = forked.start(arguments, command)
        for name in names or self.names:
            wait_until(lambda name=name: self.is_serving(name))

    def is_serving(self, name):
        assert self.processes[name].returncode is None, self.processes[name].communicate()
        with self.client(name) as client:
            return client.is_serving

    def kill(self, name):
        """Kill a node, and return what it had shown."""
        process = self.processes.pop(name)
        process.kill()
        shown = process.communicate()[1]
        process.stdout.close()
        process.stderr.close()
        assert "Traceback" not in shown, shown
        return shown

    def run(self, name, command, *arguments, status=0):
        return run(command, *arguments, *self.options(name), status=status)

    def client(self, name):
        federation, _ = peers_only(Config.load(Path("peers.yaml")))
        return closing(
            Client(federation, Identity.load(Path(f"{name}.key")), Path(f"{name}.state"))
        )

    def state(self, name, study):
        """Return a study's state at one peer, or "" if it has not heard of it."""
        with self.client(name) as client:
            states = [client.state_of(each) for each in client.studies() if each.name == study]
        return "".join(states)

    def wait_for(self, study, text, *names):
        for name in names or ["stat"]:
            wait_until(
                lambda name=name: text in self.state(name, study) and self.state(name, study)
            )

    def propose(self, text, *more, by="stat"):
        return self.run(by, "propose", write("study.yaml", text), "--no-wait", *more).stdout.strip()

    def propose_in(self, client, text):
        """Propose a study in this process, which takes less time than its run."""
        return client.propose(
            study_file.from_file(write("study.yaml", text), client.federation)
        ).name

    def approve(self, study, *names):
        for name in names or self.sites:
            self.wait_for(study, "", name)
            self.run(name, "approve", study)

    def results(self, text, status=0, by="stat"):
        """Propose a study or pick it up, and wait for its end."""
        return self.run(by, "propose", write("study.yaml", text), status=status)

    def runs(self, name):
        """Return the ids of the runs in a site's ledger, which has each that summed any value."""
        return {entry["run"] for entry in read_json(f"{name}.state/ledger.json")["runs"]}
