"""One record signs all the result files, so a plan whose names would not fit in it is refused."""

import json

import pytest
from support.method_data import SCHEMA, SHARED

from p2p_gnb.config import loader
from p2p_gnb.config.keys import Identity
from p2p_gnb.errors import InputError
from p2p_gnb.node.plan import Plan
from p2p_gnb.ring.protocol import records

NINE_FILES = {"kind": "regression", "treatment": "drug", "meta": "drug", "imputations": 2}


def plan_of_fifty(folder, prefix):
    study = [{"name": f"{prefix}{number:02}", **NINE_FILES} for number in range(50)]
    path = folder / "peers.yaml"
    path.write_text(json.dumps({"schema": SCHEMA, "privacy": SHARED, "study": study}))
    config = loader.Config(loader.load_yaml(path))
    return Plan.read(config, config.schema())


def test_names_too_long_to_sign_are_refused_with_the_plan(tmp_path):
    with pytest.raises(InputError, match="too long to sign") as refusal:
        plan_of_fifty(tmp_path, "д" * 62)
    assert "shorter names" in refusal.value.hint


@pytest.mark.parametrize("prefix", ["a" * 62, "д" * 45], ids=["ASCII", "Cyrillic"])
def test_the_longest_names_that_are_allowed_can_be_signed(tmp_path, prefix):
    names = [*plan_of_fifty(tmp_path, prefix).result_files, "settings.json", "public-report.html"]
    files = tuple(records.Digest(name, bytes(32)) for name in names)
    identity = Identity(bytes(32))
    signed = records.sign(identity, "ana", 1, 1, records.Finish(bytes(32), bytes(32), files))
    assert records.decode(signed.raw, {identity.public_key: "ana"}).body.files == files
