"""A proposal and a delivery are someone else's input."""

import shutil
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from support.commands import IRIS_SCHEMA, ROOT, run, write
from support.simulated_ring import identity_of
from support.simulated_standing import standing_federation
from support.standing import STUDY, StandingSites

from p2p_gnb import InputError, P2PError
from p2p_gnb.config.formula import parse_conversion
from p2p_gnb.config.keys import seal_for
from p2p_gnb.config.loader import Config
from p2p_gnb.node.plan import peers_only
from p2p_gnb.ring.protocol.records import encode
from p2p_gnb.standing import client, results, statements, study_file
from p2p_gnb.standing.client import Client
from p2p_gnb.standing.statements import Delivery, NamedFile
from p2p_gnb.tables.recipe import conversions_for
from p2p_gnb.util.sodium import seal

FEDERATION = standing_federation()
MODEL = ROOT / "tests/samples/1/model.json"
SAMPLE = ROOT / "tests/samples/3/standing"


def proposal_of(text):
    return study_file.from_file(write("study.yaml", text), FEDERATION)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (IRIS_SCHEMA + "model: {kind: custom}", "study.yaml, line 2: a custom model is a program"),
        ("study: [{kind: custom}]", "a custom model is a program"),
        (IRIS_SCHEMA + "peers: [{name: eve}]", "line 2: a study file cannot list peers"),
        (IRIS_SCHEMA + "data: /etc/passwd", 'unknown key "data"'),
        (IRIS_SCHEMA + "quorum: 2", "cannot be 2 with 4 sites"),
        (IRIS_SCHEMA + "timeout: 1ms", "at least 1s"),
        ("model: {kind: validate, model: none.json}", "none.json"),
    ],
)
def test_what_cannot_be_proposed(text, complaint):
    with pytest.raises(InputError, match=complaint):
        proposal_of(text)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"text": f"model: {{kind: validate, model: '{MODEL}'}}".encode()}, "did not come with"),
        ({"text": b"model: {kind: validate}"}, "did not come with"),
        ({"text": b"model: {kind: custom}"}, "a custom model is a program"),
        ({"text": IRIS_SCHEMA.encode() + b"quorum: all", "quorum": 3}, "contradicts"),
        ({"quorum": 1}, "cannot be 1 with 4 sites"),
        ({"timeout_ms": 1}, "at least 1s"),
        ({"text": b" " * (3 << 20)}, "larger than"),
        ({"text": b"\xff\x00"}, "the proposal, line 1"),
    ],
)
def test_what_a_site_refuses_in_a_proposal_that_was_made_by_hand(changes, complaint):
    shutil.copy(MODEL, "model.json")
    with pytest.raises(InputError, match=complaint):
        study_file.read(proposal_of(IRIS_SCHEMA)._replace(**changes), FEDERATION)


def test_the_size_of_a_proposal_is_limited_at_both_ends(monkeypatch):
    proposal = proposal_of(f"model: {{kind: validate, model: '{MODEL}'}}")
    padded = NamedFile("model-1.json", bytes(statements.MAX_PROPOSAL_BYTES + (1 << 20)))
    proposal = proposal._replace(models=(padded,))
    with pytest.raises(ValueError, match="size"):
        statements.decode(statements.sign(identity_of("stat"), bytes(32), 0, proposal).raw)
    monkeypatch.setattr(study_file, "MAX_PROPOSAL_BYTES", 100)
    with pytest.raises(InputError, match="limit for a proposal"):
        study_file.from_file(Path("study.yaml"), FEDERATION)


def test_the_open_proposals_of_one_peer_are_limited_at_both_ends(monkeypatch):
    with StandingSites(("ana", "ben")) as sites, sites.client("stat") as stat:
        proposal = study_file.from_file(write("study.yaml", STUDY), stat.federation)
        studies = [stat.propose(proposal._replace(title=f"{i}")) for i in range(client.MAX_PENDING)]
        with pytest.raises(InputError, match="has 50 proposals open"):
            stat.propose(proposal)
        monkeypatch.setattr(client, "MAX_PENDING", 51)
        extra = stat.propose(proposal)
        sites.serve("stat", "hub", "ana")
        sites.wait_for(extra.name, "already has 50 proposals open")
        assert "waiting for ana" in sites.state("stat", studies[-1].name)


def test_a_conversion_is_skipped_for_a_study_without_its_column_but_not_if_misspelt():
    schema = study_file.read(proposal_of(IRIS_SCHEMA), FEDERATION)[1].schema
    texts = "x0 = 2 * x0", "chol = 38.67 * chol", "bmi = x1 / x2", "x11 = 2 * x1"
    kept = conversions_for(schema, [parse_conversion(text) for text in texts])
    assert [conversion.target for conversion in kept] == ["x0", "x11"]


@pytest.fixture
def sample():
    """The analyst of a stored federation, whose one study has finished."""
    shutil.copytree(SAMPLE, ".", dirs_exist_ok=True)
    identity_of("stat").save(Path("stat.key"))
    return ["--key", "stat.key", "--state", "."]


def test_a_stored_trail_and_stored_approvals_open(sample):
    assert run("studies", *sample).stdout.endswith('"study" by stat: finished\n')
    study = run("propose", "study.yaml", *sample).stdout.split()[0]
    folder = Path("results", study)
    assert (folder / "approvals.json").read_bytes() == Path("approvals.json").read_bytes()
    run("verify", folder, "--config", "peers.yaml")
    assert "ben approved it" in run("review", study, *sample).stdout

    write(folder / "model.json", "my edit")
    run("propose", "study.yaml", *sample)
    run("verify", folder, "--config", "peers.yaml")
    assert [path.read_text() for path in folder.glob("previous/*/*")] == ["my edit"]
    write("studies.db", "not a database" * 100)
    assert "move that file aside" in run("studies", *sample, status=2).stderr


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("model.json", "not the file that was signed"),
        ("receipt.json", "damaged"),
        ("study.yaml", "of another run"),
        ("../x", None),
    ],
)
def test_a_delivery_is_verified_before_anything_is_written(sample, name, complaint):
    folder = Path("results", run("propose", "study.yaml", *sample).stdout.split()[0])
    sent = {path.name: path.read_bytes() for path in folder.iterdir()} | {name: b"{}"}
    packed = zlib.compress(encode((tuple(sent.items()),)))
    key, stat = bytes(32), identity_of("stat")
    delivery = Delivery((b"", b"", seal_for(stat.public_key, key), b""), bytes(seal(key, packed)))
    federation, _ = peers_only(Config.load(Path("peers.yaml")))
    with closing(Client(federation, stat, Path())) as analyst:
        (study,) = analyst.studies()
        analyst.trail._run("DELETE FROM statements WHERE kind = 6")
        if complaint == "of another run":
            analyst.trail._run("DELETE FROM statements WHERE kind = 4")
        analyst.trail.add(statements.sign(identity_of("ana"), study.id, 0, delivery))
        (study,) = analyst.studies()
        if complaint:
            with pytest.raises(P2PError, match=complaint):
                results.save(study, analyst.trail, federation, Path("new/folder"))
        else:
            results.save(study, analyst.trail, federation, Path("new/folder"))
    assert Path("new").exists() == (not complaint) and not Path("new/x").exists()
