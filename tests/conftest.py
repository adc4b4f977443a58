import gc
import shutil
import threading
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
from support import forked, postgres, proxies, simulated_ring
from support.commands import ROOT, run
from threadpoolctl import threadpool_limits

from p2p_gnb.config import keys
from p2p_gnb.node.members import Members
from p2p_gnb.ring.driver import RingDriver
from p2p_gnb.ring.protocol import records
from p2p_gnb.standing import statements
from p2p_gnb.stats import draws

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "system":
            item.add_marker(pytest.mark.system)
    # The firewall trials mostly wait, so they go first, while there is other work to do.
    items.sort(key=lambda item: item.path.name != "test_firewalls.py")


def pytest_collection_finish():
    gc.freeze()  # or each collection walks every library that the tests import
    gc.set_threshold(20_000)  # as the commands do
    threadpool_limits(1, "openmp")  # scikit-learn's threads would spin while other tests run
    # Every simulated peer checks the same signatures, and the answer depends on nothing else.
    records.is_signed = statements.is_signed = lru_cache(1024)(keys.is_signed)


@pytest.fixture(autouse=True)
def unflushed():
    with simulated_ring.unflushed():
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with a state folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))
    for name in ("PYTHONUTF8", "P2P_GNB_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def start():
    """Start commands in the background. Any still running when the test ends are killed."""
    started = []

    def start(*arguments, **options):
        started.append(forked.start(arguments, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()
        process.stderr.close()


@pytest.fixture
def proxy(start):
    return partial(proxies.started, start)


class Sent(NamedTuple):
    member: int
    name: str
    premise: str
    widths: list[int]
    own: list[list[int]]
    total: list[list[int]]


@pytest.fixture
def sums(monkeypatch):
    """Each sum that any member of a simulation takes part in."""
    recorded, real = [], RingDriver.sum

    def recording(ring, name, parts, premise, shapes):
        total = real(ring, name, parts, premise, shapes)
        own, widths = [part.values.tolist() for part in parts], [part.width for part in parts]
        recorded.append(Sent(id(ring), name, premise, widths, own, [t.tolist() for t in total]))
        return total

    monkeypatch.setattr(RingDriver, "sum", recording)
    return recorded


@pytest.fixture
def seeded(monkeypatch):
    """Replace the trees' secret draws in a simulation, so that a test's figures can be replayed."""
    drawn, members = threading.local(), Members.__init__

    def joining(self, ring, roster):
        members(self, ring, roster)
        drawn.random = np.random.default_rng(roster.position)

    monkeypatch.setattr(Members, "__init__", joining)
    monkeypatch.setattr(draws, "random_bytes", lambda size: bytearray(drawn.random.bytes(size)))
    monkeypatch.setattr(draws, "secret_table", lambda secret: drawn.random.random(1 << 16))


@pytest.fixture(scope="session")
def server():
    with postgres.running() as started:
        yield started


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("iris")
    done = run("local", "--dataset", "iris", "--config", ROOT / "peers.yaml", "--out", out)
    assert "44 of 45" in done.stdout
    return out


@pytest.fixture
def iris(finished):
    """The result folder of the example federation."""
    return Path(shutil.copytree(finished, "out"))
