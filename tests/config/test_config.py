"""Keys, and `peers.yaml`."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import ROOT, config_of, federation_in, run, write
from support.simulated_ring import identity_of

from p2p_gnb.config.keys import Identity, format_key, parse_key
from p2p_gnb.config.loader import Config
from p2p_gnb.config.schema import Category, Column, Schema, sort_categories
from p2p_gnb.config.template import to_yaml
from p2p_gnb.errors import InputError
from p2p_gnb.node.plan import Plan, agreed
from p2p_gnb.util.text import nearest, parse_duration, trimmed

ANA, BEN = (format_key(identity_of(name).public_key) for name in ("ana", "ben"))
MIRROR = format_key(bytes([*parse_key(ANA)[:31], parse_key(ANA)[31] ^ 0x80]))
GOOD = f"""\
peers:
  - name: ana
    address: 127.0.0.1:5551
    public_key: {ANA}
  - name: ben
    address: 127.0.0.1:5552
    public_key: {BEN}
schema:
  label: y
  classes: [no, yes]
  features: [x, z]
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("name: ben", "name: ANA", 'line 5: peer "ANA" has the same name as "ana"'),
        (BEN, ANA, "line 5: .* same public_key"),
        (BEN, MIRROR, "line 5: .* same public_key"),
        (":5552", ":5551", "line 5: .* same address"),
        (":5552", ":99999", "line 6: address .* is not HOST:PORT"),
        (BEN, BEN[:-3], "line 7: .* fails its checksum"),
        ("name: ben", "name: ../ben", "line 5: name"),
        (
            "features",
            "featurs",
            'line 11: unknown key "featurs" in schema\nhint: did you mean "features"',
        ),
        ("[x, z]", "[x, y]", 'line 11: "y" is listed twice'),
        ("[x, z]", "[x, z", "line 12: .* starts on line 11"),
        ("[x, z]", "[" * 600, "line 11: this is nested too deeply"),
        ("[no, yes]", "[no]", "line 10: there must be at least two classes"),
        ("  label: y\n", "  label: y\n  label: x\n", 'line 10: "label" is given twice'),
        ("  label: y\n", "", "line 8: schema has no label"),
        ("  label", "\tlabel", "line 9: "),
        ("schema:", "timeout: soon\nschema:", 'line 8: timeout "soon" is not a duration'),
        ("schema:", "format: 2\nnovelty: 1\nschema:", "line 8: format 2 is too new"),
        ("schema:", "evaluation: {holdout: 30}\nschema:", "line 8: holdout must be from 0 to 1"),
        ("schema:", "model: {priors: [1]}\nschema:", "line 8: there are 1 priors for 2 classes"),
        (
            "[no, yes]\n  features: [x, z]",
            "[yes, no]\n  features: [x]\nmodel: {priors: [0.9, 0.1]}",
            "line 12: it is not clear whether the list of priors",
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(old, new, message):
    with pytest.raises(InputError, match=f"peers.yaml, {message}"):
        federation_in(GOOD.replace(old, new))


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        ("kind: logistic, treshold: 0.2", 'did you mean "threshold"'),
        ("kind: trees, learning-rate: 1", 'did you mean "learning_rate"'),
        ("kind: logistic, tolerance: 1", 'did you mean "tol"'),
        ("kind: logistic, max_iter: 9", "here that is called `max_rounds`"),
        ("kind: logistic, verbose: 1", "choose from kind, features, "),
        ("kind: trees, min_count: 3", "`min_count` belongs in the `privacy` section"),
        (
            "kind: trees, max_rounds: 9",
            "that is a key of logistic; this kind takes kind, .* l2 and where",
        ),
        ("depth: 3", "that is a key of trees; this kind takes kind, "),
        ("kind: cox, threshold: 0.2", "that is a key of naive-bayes, logistic, trees, "),
    ],
)
def test_an_unknown_key_of_a_model_gets_a_hint(model, hint):
    with pytest.raises(InputError, match=f"line 12: unknown key .*\nhint: {hint}"):
        federation_in(GOOD + f"model: {{{model}}}")


@pytest.mark.parametrize(
    ("old", "mistaken", "hint", "corrected"),
    [
        ("schema:", "min_count: 5\nschema:", "`privacy:`", "privacy: {min_count: 5}\nschema:"),
        ("schema:", "folds: 5\nschema:", "`evaluation:`", "evaluation: {folds: 5}\nschema:"),
        ("schema:", "privacy: {k: 5}\nschema:", "`min_count`", "privacy: {min_count: 5}\nschema:"),
        (
            "schema:",
            "evaluation: {cv: 5}\nschema:",
            "`folds: 5`",
            "evaluation: {folds: 5}\nschema:",
        ),
        ("  features", "features", "`schema:`", "  features"),
        ("label:", "target:", "`label`", "label:"),
        ("address: 127.0.0.1:5552", "host: b", "`address: HOST:PORT`", "address: b:5552"),
        ("z]", "{name: z, type: text}]", "`categories`", "{name: z, categories: [a, b]}]"),
    ],
)
def test_a_common_wrong_key_gets_a_hint_that_works(old, mistaken, hint, corrected):
    with pytest.raises(InputError, match="unknown key") as raised:
        federation_in(GOOD.replace(old, mistaken))
    assert hint in raised.value.hint
    federation_in(GOOD.replace(old, corrected))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *[("min_cnt", "min_count"), ("tlo", "tol"), ("too", "tol"), ("Min Count", "min_count")],
        *[("chol", "cholesterol"), ("age", "Age_years"), ("血圧値", "血圧"), ("<=50K.", "<=50K")],
        ("male", None),
        *[("threshold", None), ("min_leaf", None), ("sex", None), ("C", None), ("", None)],
    ],
)
def test_only_a_plausible_typo_gets_a_suggestion(written, meant):
    choices = [
        "female",
        "tol",
        "min_count",
        "cholesterol",
        "Age_years",
        "seed",
        "x",
        "血圧",
        "<=50K",
        ">50K",
    ]
    assert nearest(written, choices) == meant


def test_an_alias_bomb_is_refused():
    lines = ["a0: &a0 [x]"] + [
        f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 10)}]" for i in range(1, 10)
    ]
    with pytest.raises(InputError, match="more than 500,000 values"):
        config_of("\n".join(lines))


def test_every_typo_of_one_character_in_a_key_is_caught():
    for place in range(len(ANA)):
        with pytest.raises(ValueError, match=r"checksum|does not start"):
            parse_key(ANA[:place] + ("a" if ANA[place] != "a" else "b") + ANA[place + 1 :])


@pytest.mark.parametrize(
    ("written", "classes"),
    [
        ("[yes, no]", ["no", "yes"]),
        ("[10, 9, -1]", [-1, 9, 10]),
        ("[010, 8, 1.10]", ["010", "1.10", "8"]),
    ],
)
def test_classes_keep_their_spelling_and_sort_as_in_scikit_learn(written, classes):
    assert config_of(GOOD.replace("[no, yes]", written)).schema().classes == classes


def test_digests_ignore_layout_addresses_timeout_and_spelt_out_defaults():
    digests = federation_in(GOOD).section_digests()
    same = GOOD.replace("5552", "7000").replace("[no, yes]", "['yes', \"no\"]  # note")
    same += "timeout: 1h\nquorum: all\nmodel: {var_smoothing: 0.000000001}\n"
    assert federation_in(same).section_digests() == digests
    other = federation_in(GOOD + "evaluation: {seed: 1}").section_digests()
    assert [name for name in digests if digests[name] != other[name]] == ["evaluation"]


@given(st.lists(st.text(min_size=1).map(trimmed).filter(bool), min_size=4, max_size=4, unique=True))
def test_any_names_survive_being_written_and_read(names):
    classes = sort_categories([Category(name) for name in names[:2]])
    schema = Schema(Column(names[2], categories=classes), (Column(names[3]),))
    config = config_of(GOOD)
    study = Plan.read(config.rehearsed(), schema)
    federation = config.federation(config.peers(), study.settings())
    assert agreed(config_of(to_yaml(federation))) == (federation, study)


def test_durations():
    assert [*map(parse_duration, ["90", "1.5s", "10 min", "1h30m"])] == [90, 1.5, 600, 5400]


def test_keygen_writes_a_private_key_once_and_prints_a_usable_entry():
    entry = run("keygen", "ben", "--address", "[::1]:5555").stdout
    assert os.name != "posix" or Path("ben.key").stat().st_mode & 0o777 == 0o600
    before, after = GOOD.split("  - name: ben")[0], GOOD[GOOD.index("schema:") :]
    peer = Config.load(write("peers.yaml", before + entry + after)).peers()[1]
    assert peer.public_key == Identity.load(Path("ben.key")).public_key
    assert format_key(peer.public_key) == Path("ben.pub").read_text().strip()
    assert peer.address == ("::1", 5555)
    assert "never overwritten" in run("keygen", "ben", status=2).stderr
    assert Identity.load(Path("ben.key")).public_key == peer.public_key


def test_a_private_key_is_never_repeated_in_an_error():
    Identity.generate().save(Path("ana.key"))
    secret = Path("ana.key").read_text().strip()
    with pytest.raises(InputError, match="is a private key") as pasted:
        federation_in(GOOD.replace(ANA, secret))
    with pytest.raises(InputError, match="line 1: this is not an intact") as damaged:
        Identity.load(write("ana.key", secret[:-1]))
    assert secret[20:40] not in f"{pasted.value}{damaged.value}"


def test_node_says_how_to_make_keys_for_the_example_file():
    Identity.generate().save(Path("me.key"))
    said = run("node", "--key", "me.key", "--config", ROOT / "peers.yaml", status=2).stderr
    assert 'peer "peer-1" has no public_key' in said and "p2p-gnb keygen" in said
