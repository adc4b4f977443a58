"""A results folder belongs to one run at a time, holds one run's files, and spares its inputs."""

import errno
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from support.commands import (
    ALL_TRAIN,
    IRIS_SCHEMA,
    IRIS_X,
    IRIS_Y,
    ROOT,
    Sites,
    finish,
    posix_only,
    read_json,
    run,
    wait_for_log,
    write,
    write_rows,
)

import p2p_gnb
from p2p_gnb.errors import InputError
from p2p_gnb.output.folder import Folder
from p2p_gnb.util import files, system

LOGISTIC = ALL_TRAIN + "model: {kind: logistic}\n"
THREE = ALL_TRAIN + "study: [{kind: logistic}, {kind: describe}, {kind: naive-bayes}]\n"
OTHER = ALL_TRAIN + "study: [{name: other, kind: naive-bayes}]\n"
OF_A_STUDY = {"node.log", "receipt.json", "settings.json", "report.html", "public-report.html"}


def contents(folder):
    """Map each file outside `previous` to its bytes."""
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    kept = [path for path in paths if "previous" not in path.relative_to(folder).parts]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}


def run_both(start, sites, *options):
    """Return what ana said. The options are hers."""
    ben = start(*sites.node("ben", "--allow-difference"))
    said = run(*sites.node("ana", "--allow-difference", *options)).stderr
    finish(ben)
    return said


def test_a_second_run_in_one_folder_is_refused_and_leaves_no_trace(start):
    sites = Sites("ana", "ben")
    ana = start(*sites.node("ana"))
    wait_for_log("ana", "read:")
    for out in ("ana", Path("ana").absolute()):
        assert "another run is using" in run(*sites.node("ben", "--out", out), status=2).stderr
    checked = run(*sites.node("ben", "--out", "ana", command="check"), status=2)
    assert "PROBLEM another run is using" in checked.stdout
    assert "another run" in run("local", "--dataset", "iris", "--out", "ana", status=2).stderr
    run(*sites.node("ana", command="check"))
    run(*sites.node("ben"))
    finish(ana)
    assert "[ben]" not in Path("ana/node.log").read_text() and not Path("ana/previous").exists()
    assert {*contents("ana")} == OF_A_STUDY | {"model.json", "metrics.json", "local-metrics.json"}


def test_python_is_refused_a_folder_that_is_in_use():
    with Folder(Path("out")).held(), pytest.raises(InputError, match="another run is using"):
        p2p_gnb.rehearse(lambda ring, site: site, [1, 2], out="out")
    assert p2p_gnb.rehearse(lambda ring, site: site, [1, 2], out="out") == [1, 2]


@pytest.mark.parametrize("option", ["--data", "--test"])
@pytest.mark.parametrize("spelling", ["table.csv", "ana/../table.csv", "t*.csv"])
def test_a_table_that_the_results_would_replace_is_refused_before_joining(option, spelling):
    sites = Sites("ana", "ben", settings=LOGISTIC)
    os.mkdir("ana")
    rows = Path(shutil.copy("ana.csv", "table.csv")).read_bytes()
    for command in ("node", "check"):
        done = run(*sites.node("ana", option, spelling, "--out", ".", command=command), status=2)
        assert "table.csv, but writing its results to . would move it" in done.stderr + done.stdout
    assert Path("table.csv").read_bytes() == rows and not Path("previous").exists()


def test_a_table_of_that_name_stays_beside_a_run_that_writes_none(start):
    sites = Sites("ana", "ben")
    rows = Path(shutil.copy("ana.csv", "table.csv")).read_bytes()
    for _ in range(2):
        run_both(start, sites, "--data", "table.csv", "--out", ".")
    assert Path("table.csv").read_bytes() == rows


def test_a_model_is_not_validated_into_the_folder_that_it_is_in(start):
    sites = Sites("ana", "ben", settings=THREE)
    run_both(start, sites)
    before = contents("ana")
    write("peers.yaml", sites.peers + "model: {kind: validate, model: ana/logistic/model.json}\n")
    assert "would move it" in run(*sites.node("ana"), status=2).stderr
    assert contents("ana") | {"node.log": b""} == before | {"node.log": b""}
    run_both(start, sites, "--out", "validated")  # as the hint says


@pytest.mark.parametrize(
    "options",
    [
        ["--dataset", "iris", "--config", "out/peers.yaml"],
        ["--dataset", "iris", "--config", "validate.yaml"],
        ["--data", "out/peer-5/previous/rows.csv", "--label", "y"],
    ],
)
def test_a_rehearsal_moves_none_of_its_inputs(iris, options):
    write("validate.yaml", "model: {kind: validate, model: out/peer-1/model.json}")
    write_rows("out/peer-5/previous/rows.csv", IRIS_X, IRIS_Y)
    before = contents(iris)
    assert "would move it" in run("local", *options, "--out", iris, status=2).stderr
    assert contents(iris) == before


@pytest.mark.parametrize("loss", ["none", "the receipt", "a damaged receipt", "every file on top"])
def test_only_the_new_runs_files_are_left_and_it_says_what_it_moved(start, loss):
    sites = Sites("ana", "ben", settings=THREE)
    run_both(start, sites)
    gone = {"the receipt": ["receipt.json"], "every file on top": OF_A_STUDY}.get(loss, [])
    for name in gone:
        Path("ana", name).unlink()
    if loss == "a damaged receipt":
        write("ana/receipt.json", "{")
    before = contents("ana")
    own = {
        "logistic/notes.txt": b"mine",
        "mine/table.csv": b"id,age\n",
        "mine/model.json": b'{"weights": []}',
        "copy/model.json": before["logistic/model.json"],
    }
    for name, data in own.items():
        write(f"ana/{name}", data)
    write("peers.yaml", sites.peers + IRIS_SCHEMA + OTHER)
    said = run_both(start, sites)
    after = contents("ana")
    new = {f"other/{name}" for name in ("model.json", "metrics.json", "local-metrics.json")}
    assert {*after} == OF_A_STUDY | new | {*own} and own.items() <= after.items()
    moved = {}
    for folder in Path("ana/previous").iterdir():
        moved |= contents(folder)
    assert moved == before
    for text in (said, after["node.log"].decode()):
        assert "describe/table.csv" in text and f"to {Path('ana/previous')}" in text


def test_a_table_without_its_receipt_does_not_stay_beside_another_model(start):
    sites = Sites("ana", "ben", settings=LOGISTIC)
    run_both(start, sites)
    os.remove("ana/receipt.json")
    write("peers.yaml", sites.peers + IRIS_SCHEMA + ALL_TRAIN)
    run_both(start, sites)
    assert "table.csv" not in contents("ana")


def test_a_rehearsal_and_a_run_take_each_others_place(start, iris):
    key = write(iris / "peer-5/mine.key", "mine")
    run("local", "--dataset", "iris", "--out", iris)
    assert [*key.parent.iterdir()] == [key]
    shutil.rmtree(key.parent)
    assert sorted(path.name for path in iris.glob("peer-*")) == ["peer-1", "peer-2", "peer-3"]
    run_both(start, Sites("ana", "ben"), "--out", iris)
    assert not [name for name in contents(iris) if name.startswith("peer")]
    said = run("local", "--dataset", "iris", "--out", iris).stderr
    on_top = {name for name in contents(iris) if "/" not in name}
    assert on_top == {"peers.yaml", "report.html", "public-report.html"}
    assert "moved the earlier node.log, model.json" in said


def test_a_simulation_of_fewer_sites_leaves_no_earlier_peer(capsys):
    for count in (3, 2):
        p2p_gnb.rehearse(lambda ring, site: ring.sum(site), range(count), out="out")
    assert sorted(os.listdir("out")) == ["peer-1", "peer-2", "previous"]
    assert "moved the earlier peer-3" in capsys.readouterr().err


def test_one_runs_folder_is_not_an_analysis_of_another():
    sites = Sites("ana", "ben", settings=THREE)
    shutil.copytree(ROOT / "tests/samples/2/study", "study")
    before = contents("study")
    for name in ("small", "curve"):
        said = run(*sites.node("ana", "--out", f"study/{name}"), status=2).stderr
        assert "holds part of a study's results" in said
    assert contents("study") == before
    shutil.copytree("study", "ana/logistic")
    assert "holds another run's results" in run(*sites.node("ana"), status=2).stderr


def test_nor_if_it_came_to_be_while_the_study_waited(start):
    sites = Sites("ana", "ben", settings=OTHER)
    ana = start(*sites.node("ana"))
    wait_for_log("ana", "read:")
    before = contents(shutil.copytree(ROOT / "tests/samples/2/regression", "ana/other"))
    write("ana/other/receipt.json", "{}")
    ben = start(*sites.node("ben"))
    assert "holds another run's results" in finish(ana, status=2)
    assert contents("ana/other") == before | {"receipt.json": b"{}"}
    os.rename("ana/other", "elsewhere")  # as the hint says
    run(*sites.node("ana"))
    finish(ben)


FULL_AT = """
import errno, sys
from p2p_gnb import cli
from p2p_gnb.util import system
name, move = sys.argv.pop(1), system.move
def full(source, target):
    if target.as_posix().endswith(name):
        raise OSError(errno.ENOSPC, "No space left on device")
    move(source, target)
system.move = full
cli.main()
"""


@pytest.mark.parametrize("name", ["logistic/model.json", "logistic/metrics.json"])
def test_after_a_full_disk_only_what_was_written_is_listed(start, name):
    sites = Sites("ana", "ben", settings=THREE)
    ben = start(*sites.node("ben"))
    said = finish(start(*sites.node("ana"), command=[sys.executable, "-c", FULL_AT, name]), 2)
    written = {path for path in contents("ana") if "/" in path}
    assert name not in written and {*read_json("ana/receipt.json")["digests"]} == written
    remarks = [line for line in said.splitlines() if "kept" in line or "earlier" in line]
    assert len(remarks) == bool(written) and Path(name).name not in "".join(remarks)
    assert all(Path(path).name in remarks[0] for path in written)
    run(*sites.node("ana"))
    finish(ben)
    run("verify", "ana", "--config", "peers.yaml")
    assert not Path("ana/previous").exists()


@posix_only
@pytest.mark.parametrize("code", [errno.EINVAL, errno.EBADF, errno.EIO])
def test_a_folder_that_cannot_be_synced_is_written_but_a_failing_disk_is_not(monkeypatch, code):
    def sync(descriptor, times_too=True):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(system, "sync", sync)
    if code == errno.EIO:
        with pytest.raises(InputError, match="cannot write"):
            files.write(Path("file"), b"")
    else:
        assert p2p_gnb.rehearse(lambda ring, site: ring.sum(site), [1, 2], out="out") == [3, 3]
        assert read_json("out/peer-1/receipt.json")["complete"]


def test_a_share_without_locks_still_takes_results(monkeypatch, caplog):
    def lock(descriptor, waits):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(system, "lock", lock)
    with Folder(Path("out")).held():
        assert "out cannot be locked" in caplog.text
    assert not os.listdir("out")
