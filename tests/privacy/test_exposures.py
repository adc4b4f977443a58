"""Each way that totals can expose someone: done with the guard off, then refused with it on."""

import json
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    ALL_TRAIN,
    IRIS_X,
    IRIS_Y,
    Sites,
    config_of,
    finish,
    local,
    read_json,
    run,
    write,
)

from p2p_gnb import InputError, PrivacyError
from p2p_gnb.batch import Batch
from p2p_gnb.site import state
from p2p_gnb.site.node import Node
from p2p_gnb.site.study import agreed
from p2p_gnb.tables.table import MemoryTable

COMMON = ["y,x,z\ncommon,1,5\ncommon,2,6\n", "y,x,z\ncommon,3,7\n", "y,x,z\ncommon,4,8\n"]
SCHEMA = "schema: {label: y, classes: [common, rare], features: [x, z]}\n"


def test_a_lone_patient():
    tables = [*COMMON[:2], COMMON[2] + "rare,61.5,240\n"]
    said = local(tables, SCHEMA + ALL_TRAIN).stderr
    assert read_json("results/s0/model.json")["theta"][1] == [61.5, 240]
    assert 'one or two people in class "rare"' in said

    said = local(
        tables, SCHEMA + ALL_TRAIN + "privacy: {min_count: 3}", "--out", "o", status=4
    ).stderr
    assert 'fewer than 3 rows for class "rare"' in said and "merge the class" in said
    assert not [*Path("o").glob("*/model.json")]


def test_min_count_stops_every_peer_before_any_moment_is_sent(start):
    sites = Sites("ana", "ben", "cleo", settings=ALL_TRAIN + "privacy: {min_count: 51}")
    for node in [start(*sites.node(name)) for name in sites.names]:
        finish(node, status=4)
    logs = run("logs", ".").stdout
    assert "summed counts" in logs and "summed statistics" not in logs


@pytest.mark.parametrize(
    ("rows", "settings", "named"),
    [
        ("rare,1,\nrare,2,\nrare,3,9\n", ALL_TRAIN, '"z" in class "rare"'),
        ("rare,1,2\n" * 3, "evaluation: {folds: 2}\n", " in fold "),
    ],
)
def test_min_count_covers_known_values_and_folds(rows, settings, named):
    config = SCHEMA + settings + "privacy: {min_count: 3}"
    assert named in local([*COMMON[:2], COMMON[2] + rows], config, status=4).stderr


def federate(start, sites, names, *more, status=0):
    """Return what each node said, and the sums by class that the model gives away."""
    said = [finish(node, status) for node in [start(*sites.node(n, *more)) for n in names]]
    model = read_json(names[0], "model.json")
    return said, np.array(model["theta"]) * np.array(model["class_count"])[:, None]


def test_one_site_left_out(start):
    sites = Sites(*"abcd")
    _, with_d = federate(start, sites, "abcd")
    start_of_d, end_of_d = sites.text.index("  - name: d"), sites.text.index("schema:")
    write("peers.yaml", f"federation: renamed\n{sites.text[:start_of_d]}{sites.text[end_of_d:]}")

    assert (
        "would reveal the statistics of d"
        in run(*sites.node("a", command="check"), status=4).stdout
    )
    said, unchanged = federate(start, sites, "abc", status=4)
    assert any("would reveal the statistics of d" in text for text in said)
    assert (unchanged == with_d).all()

    _, without_d = federate(start, sites, "abc", "--allow-difference")
    secret = [IRIS_X[sites.rows("d") & (label == IRIS_Y)].sum(axis=0) for label in range(3)]
    np.testing.assert_allclose(with_d - without_d, secret)
    (ledger, *_) = (
        read_json(p)
        for p in sorted(Path("state-home").rglob("ledger.json"), key=lambda p: -p.stat().st_size)
    )
    assert [bool(entry["consented_to"]) for entry in ledger["runs"]] == [False, True]
    federate(start, sites, "abc")  # the same again needs no consent


def test_one_row_added(start):
    sites = Sites(*"abc")
    _, before = federate(start, sites, "abc")
    write("b.csv", Path("b.csv").read_text() + "7.7,2.2,5.5,1.1,2\n")
    (a, b, c), _ = federate(start, sites, "abc", status=4)
    assert "as few as 1 among the training rows" in b and "--allow-difference" in b
    assert all("b declined this run" in text and "as few as" not in text for text in (a, c))
    _, after = federate(start, sites, "abc", "--allow-difference")
    np.testing.assert_allclose((after - before)[2], [7.7, 2.2, 5.5, 1.1])


class History:
    def __init__(self, settings=""):
        sites = Sites(*"abcdef")
        self.text, self.runs = sites.text + settings, 0
        self.keys = {name: identity.public_key for name, identity in sites.identities.items()}
        self.identity = sites.identities["a"]
        self.x = np.random.default_rng(0).normal(size=(4, 1000))

    def run(self, x, members="abcdef", test=None, text=None, y=None):
        federation, study = agreed(config_of(text or self.text))

        def table(x, y=None):
            labels = np.zeros(x.shape[1], int) if y is None else y
            return MemoryTable("t", study.schema, Batch(x, labels, np.arange(len(labels))))

        node = Node(
            federation, study, self.identity, None, None if test is None else table(test), Path()
        )
        guard = node.guard(state.ledger(Path()), node.read(table(x, y)))
        keys = {name: self.keys[name] for name in members}
        guard.judge(keys)
        self.runs += 1
        guard.record(bytes([self.runs]), keys)


def edited(x, rows):
    return x + (np.arange(x.shape[1]) < rows)


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        (lambda h: h.run(h.x[:, ::-1]), False),
        (
            lambda h: h.run(h.x[::-1], text=h.text.replace("x0, x1, x2, x3", "x3, x2, x1, x0")),
            False,
        ),
        (lambda h: h.run(h.x[:, 9:]), True),
        (lambda h: h.run(h.x[:, 10:]), False),
        (lambda h: h.run(edited(h.x, 9)), True),
        (lambda h: h.run(edited(h.x, 15)), False),
        (lambda h: h.run(h.x[:3, 1:], text=h.text.replace(", x3]", "]")), True),
        (lambda h: h.run(h.x, test=h.x[:, :1]), True),
        (lambda h: h.run(h.x, "abcd"), True),
        (lambda h: h.run(h.x, "abc"), False),
    ],
)
def test_what_the_ledger_refuses(change, refused):
    history = History()
    history.run(history.x)
    if refused:
        with pytest.raises(PrivacyError, match="would reveal"):
            change(history)
    else:
        change(history)
    assert len(state.ledger(Path()).entries) == 2 - refused


@pytest.mark.parametrize(
    ("before", "after", "rows", "named"),
    [
        ("holdout: 0.3", "holdout: 0.3", np.delete(np.arange(200), 5), "1 among the rows"),
        ("folds: 5", "folds: 5", np.r_[3:-1:-1, 4:200], "among the rows of fold"),
        ("folds: 5", "folds: 5", np.arange(212), "among the rows of fold"),
        ("holdout: 0.3", "folds: 3", np.arange(200), "among the rows of fold 1"),
    ],
    ids=["a row withdrawn", "rows swapped", "a dozen added", "a holdout, then folds"],
)
def test_the_ledger_sees_through_holdouts_and_folds(before, after, rows, named):
    history = History()
    history.run(history.x[:, :200], text=history.text.replace("holdout: 0", before))
    with pytest.raises(PrivacyError, match=named):
        history.run(history.x[:, rows], text=history.text.replace("holdout: 0", after))


def test_a_small_site_may_bring_the_same_rows_to_quite_another_federation():
    history = History()
    for members in ("abcdef", "abc"):
        history.run(history.x[:, :20], members, text=history.text.replace("holdout: 0", "seed: 1"))
    assert len(state.ledger(Path()).entries) == 2


def test_with_min_count_a_lone_patient_among_many_new_rows_is_refused():
    history = History("privacy: {min_count: 3}")
    history.run(history.x[:, :900])
    with pytest.raises(PrivacyError, match='1 row of class "1"'):
        history.run(history.x, y=(np.arange(1000) == 950).astype(int))


def test_between_private_runs_only_the_budget_applies():
    history = History("privacy: {epsilon: 0.1, budget: 0.3}")
    exact = history.text.partition("privacy")[0]
    bounded = [{"name": f"x{i}", "bounds": [0, 9]} for i in range(4)]
    history.text = history.text.replace("[x0, x1, x2, x3]", str(bounded))
    for members in ("abcdef", "abcde", "abcd"):
        history.run(history.x, members)
    with pytest.raises(PrivacyError, match=r"spent epsilon 0\.3 of its budget of 0\.3"):
        history.run(history.x)
    with pytest.raises(PrivacyError, match="would reveal"):
        history.run(history.x, text=exact)


def test_a_damaged_ledger_is_never_an_empty_history():
    history = History()
    history.run(history.x)
    whole = Path("ledger.json").read_text()
    emptied = json.dumps(json.loads(whole) | {"runs": []})
    for text in ("", "{}", whole[:-9], whole.replace('"run": "01"', '"run": "02"'), emptied):
        write("ledger.json", text)
        with pytest.raises(InputError, match="is damaged"):
            state.ledger(Path())
    Path("ledger.json").rename("journal")
    with pytest.raises(InputError, match="is missing"):
        state.ledger(Path())


def test_the_ledger_survives_a_kill_at_any_moment(start):
    history = History()
    history.run(history.x)
    writer = """
from pathlib import Path
from p2p_gnb.site import state
ledger = state.ledger(Path())
for _ in range(300):
    ledger.entries.append(ledger.entries[0])
    ledger.save()
    print(len(ledger.entries), flush=True)
"""
    for attempt in range(12):
        process = start(command=[sys.executable, "-c", writer])
        first = process.stdout.readline()
        time.sleep(attempt / 700)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        promised = int((first + process.stdout.read()).split()[-1])
        assert len(state.ledger(Path()).entries) in (promised, promised + 1)
