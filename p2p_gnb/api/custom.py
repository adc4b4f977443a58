"""Federating a model of your own: `join` a real federation, or `rehearse` on this machine.

A program gets a `Ring`, and sums or averages arrays with it. Each array is checked before any of it
is sent. The members also compare each call's method and array shapes, so that different calls are
never added together. The sums are masked, but neither `min_count` nor `epsilon` applies.
"""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from p2p_gnb.api import running
from p2p_gnb.api.running import PathLike, Settings
from p2p_gnb.batch import Array
from p2p_gnb.config.peers import MIN_MEMBERS, Federation, Peer
from p2p_gnb.config.schema import Schema
from p2p_gnb.config.settings import MAX_PEERS
from p2p_gnb.errors import FederationError, InputError
from p2p_gnb.local import rehearsal
from p2p_gnb.node import custom
from p2p_gnb.node.plan import Plan, agreed
from p2p_gnb.node.session import Node
from p2p_gnb.ring.protocol.vectors import LANE_BYTES, REAL_BYTES, WORD_LIMIT
from p2p_gnb.ring.transport import proxy
from p2p_gnb.stats.tally import Part
from p2p_gnb.util import events
from p2p_gnb.util.events import Topic
from p2p_gnb.util.sodium import derive
from p2p_gnb.util.text import counted, duration

MAX_NUMBERS = 20_000_000  # in one call

_ARRAY_HINT = "give an array of integers or floats, or a list of such arrays"

# `average` works in fixed point. A member's share is its weight divided by the total weight.
_WEIGHT_BITS, _WEIGHT_BYTES = 128, 32  # the bits after a weight's binary point, and its whole width
_SHARE_UNITS = 2.0**52
_MEAN_UNITS = 2.0**38  # rounding 256 members' values to these moves a mean by under 5e-10
_MAX_SHARES = 4  # the shares add up to 1, but may miss by this factor after a restart
_MEAN_LIMIT = 2**23  # the bound on a value: 2**23 * _MEAN_UNITS * _MAX_SHARES just fills an int64

S = TypeVar("S")
T = TypeVar("T")


class Ring:
    """This site's connection to the other members, through which a program sums arrays.

    `join` and `rehearse` provide one. Every member must make the same calls in the same order, one
    at a time, with the same shapes; otherwise all get a `FederationError`.

    Attributes:
        members: The names of the sites, in ring order.
        name: The name of this site.
    """

    def __init__(self, calls: custom.Calls) -> None:
        self._calls = calls
        self._busy = threading.Lock()
        self._refused = 0
        self.members = list(calls.gate.names)
        self.name = self.members[calls.gate.position]

    def sum(self, values: Any) -> Any:
        """Return the total of `values` over all members.

        `values` is a number, an array, a frame or a list of arrays. The result is a number, an
        array or a list of arrays, and is the same at every member. Integers and booleans add
        exactly, as int64. Floats come back as float64, after rounding to multiples of 2**-32.

        Raises InputError, before anything is sent, for NaN, infinity or a value beyond ±2**55.
        """
        with self._calling("sum") as call:
            given = _Arrays.of(values)
            given.refuse_beyond(WORD_LIMIT, "scale its values down")
            parts = [_exact_part(array) for array in given.arrays]
            totals = self._calls.sum(parts, [call, *given.describe(with_types=True)])
            totals = [total if total.dtype == float else total.view(np.int64) for total in totals]
            self._calls.note("sum", totals)
        return given.in_same_form(totals)

    def average(self, values: Any, weight: float = 1) -> Any:
        """Return the weighted mean of `values` over all members, as float64.

        `values` is as for `sum`, but each value must be within ±2**23, about 8 million. `weight` is
        this site's weight, usually its number of rows: 0, or from 1e-20 to 1e20. The members also
        learn the total weight.
        """
        with self._calling("average") as call:
            given = _Arrays.of(values)
            own_weight = _fixed_point_weight(weight)
            given.refuse_beyond(_MEAN_LIMIT, "scale its values down, or use `sum`")
            shapes = [call, *given.describe(with_types=False)]
            # The weights are summed first, so that each value times its share fits in 64 bits.
            weight_part = Part(np.array([own_weight], object), _WEIGHT_BYTES)
            (total_weight,) = self._calls.sum([weight_part], shapes)[0]
            if not total_weight:
                raise FederationError(
                    "every member's weight is 0", "give each site's number of rows as its weight"
                )
            means = self._mean(given.arrays, own_weight / total_weight, shapes)
            self._calls.note("average", means)
        return given.in_same_form(means)

    def _mean(self, arrays: list[Array], share: float, shapes: list[str]) -> list[Array]:
        """Return the weighted mean of each array, given this member's share of the total weight.

        The result is divided by the sum of all members' shares. That sum is not 1 if a member
        restarted with another weight after the weights were summed.
        """
        share = min(share, _MAX_SHARES)
        parts = [_scaled_part(array, share * _MEAN_UNITS) for array in arrays]
        parts.append(_scaled_part(np.ones(1), share * _SHARE_UNITS))
        *totals, (share_units,) = self._calls.sum(parts, shapes)
        shares = float(share_units) / _SHARE_UNITS
        if not 1 / _MAX_SHARES < shares < _MAX_SHARES:
            raise FederationError(
                "cannot finish this average: a site restarted with a very different weight",
                "have every site run its program again",
            )
        return [np.asarray(total.view(np.int64) / (shares * _MEAN_UNITS)) for total in totals]

    @contextmanager
    def _calling(self, method: str) -> Iterator[str]:
        """Lock the ring for one call, and yield text naming the call, for members to compare."""
        if not self._busy.acquire(blocking=False):
            self._calls.failure = FederationError(
                "two threads are using the ring", "make all its calls from one thread, in order"
            )
            raise self._calls.failure
        try:
            call = f"a call of {method}"
            # A member that skipped a call would otherwise add its next array to the others' last.
            if self._refused:
                call += f", after {self._refused} refused"
            yield call
        except InputError:
            self._refused += 1
            raise
        finally:
            self._busy.release()


@contextmanager
def join(
    config: Settings = "peers.yaml",
    key: PathLike | None = None,
    *,
    out: PathLike | None = None,
    state: PathLike | None = None,
) -> Iterator[Ring]:
    """Join a real federation, to sum or average arrays with the other sites.

    Use it in a `with` statement, which waits for the other sites and then gives a `Ring`:

        with p2p_gnb.join("peers.yaml", key="ana.key") as ring:
            mean = ring.average(coefficients, weight=len(X))

    Each site's part is masked, but neither `min_count` nor `epsilon` protects the totals. If the
    program is killed and run again, it resumes: each sum already made returns the same total.

    Args:
        config: The federation's peers.yaml, as a path or a mapping. It must have
            `model: {kind: custom}`.
        key: The path of this site's private key, from `p2p-gnb keygen`. Required.
        out: A folder for the log and the signed receipt. By default they are not kept.
        state: The folder for this site's journal and ledger. By default, one for each key.

    Raises:
        InputError: Something at this site is wrong, such as the key or the file.
        FederationError: A site did not arrive in time, or the run could not finish.
    """
    identity = running.load_identity(key)
    federation, plan = agreed(running.load_config(config))
    if not plan.is_custom:
        raise InputError(
            "`join` needs a custom model, and peers.yaml does not have one",
            "put `model: {kind: custom}` in peers.yaml, at every site",
        )
    peer = federation.peer_with(identity.public_key)
    if peer.relay:
        raise InputError(
            f"this key belongs to {peer.name}, a relay, which only forwards messages",
            "start a relay with `p2p-gnb node`",
        )
    if peer.analyst:
        raise InputError(
            f"this key belongs to {peer.name}, an analyst, which takes no part in a run",
            "give the key of a site",
        )
    with running.results_folder(out) as folder, running.reporting() as pending_warnings:
        node = Node(
            federation,
            plan,
            identity,
            data=None,
            test=None,
            out=folder,
            state=None if state is None else Path(state),
            proxy=proxy.choose_proxy(),
            inputs=running.input_files(config, key),
        )
        with custom.joined(node) as calls:
            _issue(pending_warnings)  # now, while a warning can still stop the first sum
            try:
                yield Ring(calls)
            except custom.INTERRUPTIONS:
                wait = duration(federation.silence_s)
                text = f"interrupted: run this program again to resume; the other sites wait {wait}"
                events.info(Topic.RESUMED, text)
                raise
        _issue(pending_warnings)


def _issue(pending_warnings: list[str]) -> None:
    while pending_warnings:
        warnings.warn(pending_warnings.pop(0), stacklevel=4)


def rehearse(
    train: Callable[[Ring, S], T], sites: Iterable[S], *, out: PathLike | None = None
) -> list[T]:
    """Try a program that is written for `join` on this machine, with no keys or peers.yaml.

    The sites are named peer-1, peer-2 and so on. They are threads that talk over real sockets, so
    they share any global state, such as a random seed.

        totals = p2p_gnb.rehearse(lambda ring, site: ring.sum(site), [1, 2, 3])  # 6 at each site

    Args:
        train: A function that is called as `train(ring, site)`, once for each site.
        sites: One value for each site, usually its rows. There may be from 2 to 256.
        out: A folder in which to keep each site's log and receipt.

    Returns:
        What `train` returned at each site, in the order of `sites`.
    """
    if isinstance(sites, Mapping):
        raise InputError(
            "`sites` must be a list, not a mapping", "give `sites.values()` or `sites.items()`"
        )
    by_name = {f"peer-{number}": site for number, site in enumerate(sites, 1)}
    if not MIN_MEMBERS <= len(by_name) <= MAX_PEERS:
        hint = f"a federation has from {MIN_MEMBERS} to {MAX_PEERS} sites"
        raise InputError(f"cannot rehearse with {counted(len(by_name), 'site')}", hint)
    plan = Plan(Schema(None, ()), {})
    peers = tuple(Peer(name, b"") for name in by_name)
    # The timeout is generous, since a thread that fails stops the others at once.
    federation = Federation(peers, plan.settings(), timeout_s=86400)

    def take_part(node: Node) -> T:
        with custom.joined(node) as calls:
            return train(Ring(calls), by_name[node.peer.name])

    with (
        running.results_folder(out) as folder,
        running.reporting(),
        rehearsal.staged(federation, plan, (), folder, ()) as nodes,
    ):
        return rehearsal.run_threads(take_part, nodes)


class _Arrays(NamedTuple):
    """The values that a program gave to `sum` or `average`, as arrays of real numbers."""

    arrays: list[Array]
    labels: list[str]  # for each array, words about its index and columns, if it had any
    is_list: bool  # whether the program gave a list of arrays, and so expects a list back

    @classmethod
    def of(cls, values: Any) -> "_Arrays":
        """Convert `values` to arrays, and check them. A list of plain numbers is one array."""
        if isinstance(values, Mapping):
            raise InputError("a mapping cannot be summed", "give `list(mapping.values())`")
        is_list = isinstance(values, list | tuple) and any(map(_is_array, values))
        items = values if is_list else [values]
        arrays = [_to_array(item, number) for number, item in enumerate(items, 1)]
        count = sum(array.size for array in arrays)
        if count > MAX_NUMBERS:
            problem = f"cannot sum {count:,} numbers in one call: the limit is {MAX_NUMBERS:,}"
            raise InputError(problem, "divide them between several calls")
        return cls(arrays, [_describe_labels(item) for item in items], is_list)

    def refuse_beyond(self, limit: int, hint: str) -> None:
        """Raise InputError unless every value is finite, and smaller in magnitude than `limit`."""
        for i, array in enumerate(self.arrays, 1):
            low, high = (array.min().item(), array.max().item()) if array.size else (0, 0)
            if not (math.isfinite(low) and math.isfinite(high)):
                raise InputError(
                    f"array {i} holds NaN or infinity",
                    "look for missing values, or lower the learning rate if training has diverged",
                )
            if max(-low, high) >= limit:
                raise InputError(f"array {i} is out of range: the limit is ±{limit:,}", hint)

    def describe(self, with_types: bool) -> list[str]:
        """Return text giving each array's shape and labels, which must match at every member."""
        descriptions = []
        for index, array in enumerate(self.arrays):
            text = f"array {index + 1} of shape {array.shape}"
            if with_types:
                text += ", in floats" if array.dtype.kind == "f" else ", in integers"
            descriptions.append(text + self.labels[index])
        return descriptions

    def in_same_form(self, totals: Sequence[Array]) -> Any:
        """Return the totals as a list, an array or a number, whichever the program gave."""
        results = [total[()] for total in totals]  # an array of no dimensions becomes a number
        return results if self.is_list else results[0]


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _describe_labels(item: Any) -> str:
    """Return text with a hash of a frame's index and column labels, or "" for a plain array.

    The rows of `value_counts()`, for example, come in a different order at each site, and adding
    them by position would be wrong. Comparing hashes catches that without sending any label.
    """
    axes = [getattr(item, name, None) for name in ("index", "columns")]
    labels = [list(map(str, axis)) for axis in axes if isinstance(axis, Iterable)]
    if not labels:
        return ""
    return f", with labels in the order #{derive('labels', repr(labels).encode()).hex()[:8]}"


def _to_array(item: Any, number: int) -> Array:
    """Return `item` as an array of real numbers. Errors name it by `number`, counted from 1."""
    if hasattr(item, "_mask") and np.any(item._mask):
        raise InputError(
            f"array {number} is a NumPy masked array with masked values",
            "replace them with numbers, as in array.filled(0)",
        )
    try:
        array = np.asarray(item)
    except (TypeError, ValueError, RuntimeError) as error:
        problem = f"NumPy cannot make an array of item {number}"
        raise InputError(f"{problem}: {error}", _ARRAY_HINT, problem) from None
    if array.dtype == object and all(isinstance(value, Real) for value in array.flat):
        is_whole = all(isinstance(value, Integral) for value in array.flat)
        clipped = np.clip(array, -(2**62), 2**62)  # a clipped value is later refused as too large
        array = np.array(clipped, np.int64 if is_whole else float)
    if array.dtype.kind not in "biuf":
        what = f"{type(item).__name__} of {array.dtype.name}"
        raise InputError(f"item {number} ({what}) is not real numbers", _ARRAY_HINT)
    return array


def _fixed_point_weight(weight: Any) -> int:
    """Return the weight times 2**`_WEIGHT_BITS`, or raise InputError if it is not allowed."""
    if not isinstance(weight, str):
        with suppress(TypeError, ValueError, OverflowError):
            size = float(weight)
            if size == 0 or 1e-20 <= size <= 1e20:
                return int(math.ldexp(size, _WEIGHT_BITS))
    problem = "a weight must be 0, or a number from 1e-20 to 1e20"
    raise InputError(problem, "give this site's number of rows")


def _exact_part(array: Array) -> Part:
    """Return an array as this site's input to a sum: float64 if it has floats, or else int64."""
    if array.dtype.kind == "f":
        return Part(np.asarray(array, float), REAL_BYTES)
    return Part(np.asarray(array, np.int64).view(np.uint64), LANE_BYTES)


def _scaled_part(values: Array, factor: float) -> Part:
    """Return `values * factor`, rounded to int64, as this site's input to a sum."""
    scaled = np.multiply(values, factor, out=np.empty(values.shape), dtype=float)
    return Part(np.rint(scaled, scaled).astype(np.int64).view(np.uint64), LANE_BYTES)
