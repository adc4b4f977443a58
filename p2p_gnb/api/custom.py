"""A model of one's own on the ring: `join` a real federation, or `rehearse` on this machine."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from p2p_gnb import events
from p2p_gnb.api import running
from p2p_gnb.api.arrays import Arrays
from p2p_gnb.api.running import PathLike, Settings
from p2p_gnb.batch import Array
from p2p_gnb.errors import FederationError, InputError
from p2p_gnb.events import Topic
from p2p_gnb.federation.peers import MIN_MEMBERS, Federation, Peer
from p2p_gnb.federation.schema import Schema
from p2p_gnb.federation.settings import MAX_PEERS
from p2p_gnb.local import rehearsal, threads
from p2p_gnb.ring.protocol.vectors import LANE_BYTES, REAL_BYTES, WORD_LIMIT
from p2p_gnb.ring.transport import proxy
from p2p_gnb.site import custom
from p2p_gnb.site.node import Node
from p2p_gnb.site.study import Study, agreed
from p2p_gnb.stats.tally import Part
from p2p_gnb.text import counted, duration

S = TypeVar("S")
T = TypeVar("T")

_WEIGHT_BITS, _WEIGHT_BYTES = 128, 32
_SHARE_UNITS = 2.0**52
_MEAN_UNITS = 2.0**38  # rounding 256 members' values to these moves a mean by under 5e-10
_MOST_SHARES = 4
_MEAN_LIMIT = 2**23  # which, in those units and with that many shares, just fills a lane


class Ring:
    """This site's place on the ring. Every member must make the same calls, in the same order.

    `members` are the sites' names in ring order, and `name` is this one's.
    """

    def __init__(self, calls: custom.Calls) -> None:
        self._calls, self._busy, self._refused = calls, threading.Lock(), 0
        self.members = [*calls.members.names]
        self.name = self.members[calls.members.position]

    def sum(self, values: Any) -> Any:
        """Add an array, or a list of arrays, over the members: int64 exactly, float64 to 2**-32."""
        with self._calling("sum") as call:
            arrays = Arrays.of(values)
            arrays.refuse_beyond(WORD_LIMIT, "rescale it")
            parts = [
                Part(np.asarray(each, float), REAL_BYTES)
                if each.dtype.kind == "f"
                else Part(np.asarray(each, np.int64).view(np.uint64), LANE_BYTES)
                for each in arrays.each
            ]
            totals = self._calls.sum(parts, [call, *arrays.in_words(typed=True)])
            totals = [total if total.dtype == float else total.view(np.int64) for total in totals]
            self._calls.note("sum", totals)
        return arrays.alike(totals)

    def average(self, values: Any, weight: float = 1) -> Any:
        """Return the members' weighted mean of an array, or of each in a list, in float64."""
        with self._calling("average") as call:
            arrays, own = Arrays.of(values), _in_units(weight)
            arrays.refuse_beyond(_MEAN_LIMIT, "rescale it, or use `sum`")
            shapes = [call, *arrays.in_words(typed=False)]
            # Weights go first, so that each value times its member's share fits a lane.
            (whole,) = self._calls.sum([Part(np.array([own], object), _WEIGHT_BYTES)], shapes)[0]
            if not whole:
                raise FederationError("every member's weight is 0", "give each site's rows")
            means = self._mean(arrays.each, own / whole, shapes)
            self._calls.note("average", means)
        return arrays.alike(means)

    def _mean(self, arrays: list[Array], share: float, shapes: list[str]) -> list[Array]:
        """The shares are summed too: they miss 1 if a member restarts here with another weight."""
        share = min(share, _MOST_SHARES)
        parts = [_lanes(each, share * _MEAN_UNITS) for each in arrays]
        parts.append(_lanes(np.ones(1), share * _SHARE_UNITS))
        *totals, (units,) = self._calls.sum(parts, shapes)
        if not 1 / _MOST_SHARES < (shares := float(units) / _SHARE_UNITS) < _MOST_SHARES:
            raise FederationError("a weight changed greatly at a restart", "all start again")
        return [np.asarray(total.view(np.int64) / (shares * _MEAN_UNITS)) for total in totals]

    @contextmanager
    def _calling(self, method: str) -> Iterator[str]:
        """Keep the members' calls in step. Yields words for this one, on which all must agree."""
        if not self._busy.acquire(blocking=False):
            problem, hint = "two threads are using the ring", "make its calls from one, in order"
            self._calls.failure = FederationError(problem, hint)
            raise self._calls.failure
        try:
            # A member that skipped a call would otherwise add its next array to the others' last.
            yield f"a call of {method}" + f", after {self._refused} refused" * bool(self._refused)
        except InputError:
            self._refused += 1
            raise
        finally:
            self._busy.release()


def _in_units(weight: Any) -> int:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(weight, str) and ((size := float(weight)) == 0 or 1e-20 <= size <= 1e20):
            return int(math.ldexp(size, _WEIGHT_BITS))
    problem = "a weight must be 0, or a number from 1e-20 to 1e20"
    raise InputError(problem, "give this site's number of rows")


def _lanes(values: Array, factor: float) -> Part:
    scaled = np.multiply(values, factor, out=np.empty(values.shape), dtype=float)
    return Part(np.rint(scaled, scaled).astype(np.int64).view(np.uint64), LANE_BYTES)


@contextmanager
def join(
    config: Settings = "peers.yaml",
    key: PathLike | None = None,
    *,
    out: PathLike | None = None,
    state: PathLike | None = None,
) -> Iterator[Ring]:
    """Wait for the other sites, and sum with them inside a `with` block.

    `config` must have `model: {kind: custom}`. The log and the receipt are kept in `out`. The sums
    are masked but not guarded. A program that is killed and run again resumes.
    """
    identity, (federation, study) = running.identity(key), agreed(running.config_of(config))
    if not study.is_custom:
        raise InputError(
            "the sites have not agreed to sums that a program chooses",
            "put `model: {kind: custom}` in peers.yaml, at every site",
        )
    if (peer := federation.peer_with(identity.public_key)).relay:
        raise InputError(f"{peer.name} is a relay, which adds nothing", "run `p2p-gnb node` there")
    with running.folder(out) as folder, running.telling() as cautions:
        kept = None if state is None else Path(state)
        node = Node(federation, study, identity, None, None, folder, kept, proxy=proxy.chosen())
        with custom.joined(node._replace(inputs=running.paths(config, key))) as calls:
            _warn_of(cautions)  # now, while they can still stop the first sum
            try:
                yield Ring(calls)
            except custom.INTERRUPTIONS:
                wait = duration(federation.silence_s)
                events.info(Topic.RESUMED, f"the others wait {wait}: run this again to resume")
                raise
        _warn_of(cautions)


def _warn_of(cautions: list[str]) -> None:
    while cautions:
        warnings.warn(cautions.pop(0), stacklevel=4)


def rehearse(
    train: Callable[[Ring, S], T], sites: Iterable[S], *, out: PathLike | None = None
) -> list[T]:
    """Return `train(ring, site)` for each site, run as threads that talk over real sockets."""
    if isinstance(sites, Mapping):
        raise InputError("the sites are a mapping", "give `sites.values()` or `sites.items()`")
    if not MIN_MEMBERS <= len(given := [*sites]) <= MAX_PEERS:
        hint = f"a federation has from {MIN_MEMBERS} to {MAX_PEERS}"
        raise InputError(f"that makes {counted(len(given), 'site')}", hint)
    by_name = {f"peer-{number}": site for number, site in enumerate(given, 1)}
    study, peers = Study(Schema(None, ()), {}), tuple(Peer(name, b"") for name in by_name)
    # The timeout is generous, since a thread that fails stops the others at once.
    federation = Federation(peers, study.settings(), timeout_s=86400)

    def take_part(node: Node) -> T:
        with custom.joined(node) as calls:
            return train(Ring(calls), by_name[node.peer.name])

    with (
        running.folder(out) as folder,
        running.telling(),
        rehearsal.staged(federation, study, (), folder, ()) as nodes,
    ):
        return threads.run_all(take_part, nodes)
