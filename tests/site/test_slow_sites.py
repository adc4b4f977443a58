"""A quick share of tests/slow_sites.py, and sites that come and go before a run."""

import os
import signal

import pytest
from slow_sites import assert_waited_for, freeze
from support import ALL_TRAIN, Sites, finish, posix_only, run, wait_for_log, write

pytestmark = posix_only


@pytest.mark.parametrize(
    ("kind", "quorum", "how"),
    [
        ("reading", True, "computing"),
        ("study", True, "sleeping"),
        ("study", False, "holding the interpreter lock"),
        ("custom", False, "sleeping"),
        ("custom", True, "holding the interpreter lock"),
    ],
)
def test_a_site_that_works_for_longer_than_the_timeout_is_in_the_result(kind, quorum, how):
    assert_waited_for(kind, quorum, how, seconds=5)


@pytest.mark.parametrize(("kind", "quorum"), [("study", True), ("custom", False)])
def test_a_site_that_is_frozen_amid_its_work_is_named_as_lost(kind, quorum):
    freeze(kind, quorum)


@pytest.mark.parametrize("leaving", ["at its own timeout", signal.SIGINT, signal.SIGKILL])
def test_a_peer_that_says_hello_and_leaves_is_awaited_again(start, leaving):
    sites = Sites("ana", "ben", "cleo", settings=ALL_TRAIN + "timeout: 6s\n")
    ana = start(*sites.node("ana"))
    wait_for_log("ana", "read:")
    if isinstance(leaving, str):
        run(*sites.node("ben", "--timeout", "1s"), status=3)
    else:
        ben = start(*sites.node("ben"))
        wait_for_log("ana", "here: ana and ben")
        os.kill(ben.pid, leaving)
    said = finish(ana, status=3)
    assert "gave up after waiting 6s for ben and cleo (here: ana); ben was here" in said


def test_a_bad_table_stops_its_own_site_and_no_other(start):
    sites = Sites("ana", "ben")
    ana = start(*sites.node("ana"))
    run("node", "--key", "ben.key", "--data", write("bad.csv", "x0,y\n1,0\n"), status=2)
    run(*sites.node("ben"))
    finish(ana)
    sites.assert_pooled()
