"""Reading tables on a Dask cluster that the site already runs. Each file is one partition.

Workers read and summarise with the same code as a node. Rows stay on the workers, and a row's
position comes from its file, so no result depends on how many workers there are.
"""

import os
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, reduce
from operator import add, attrgetter
from typing import Any, NamedTuple

from p2p_gnb.batch import Batch, M
from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import InputError, P2PError
from p2p_gnb.tables import sources
from p2p_gnb.tables.grid import ReadOptions, Source
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.tables.table import DataTable, RowLosses
from p2p_gnb.util import events, extras
from p2p_gnb.util.events import Event, Level, Progress, Topic
from p2p_gnb.util.text import duration

_CONNECT_S = 10
_POLL_S = 2
_WORKER_HINT = (
    "check that the scheduler and workers run this version of p2p-gnb, and that each worker has "
    "memory for a whole file"
)


class Cluster:
    """A connection to a Dask scheduler. It waits up to `timeout_s` while there is no worker."""

    def __init__(self, address: str, timeout_s: float) -> None:
        extras.require("dask", "distributed", "--dask")
        from distributed import Client

        self._address = address
        self._timeout_s = timeout_s
        with self._as_input_error("check the scheduler's address"):
            self._client: Any = Client(address, timeout=_CONNECT_S, set_as_default=False)

    @property
    def is_connected(self) -> bool:
        return bool(self._client.status == "running")

    def table(self, location: str, options: ReadOptions, schema: Schema) -> DataTable:
        """Return the table at a path on the workers, which must all see the same files."""
        if sources.is_url(location):
            raise InputError("--dask reads files, not a database", "leave out --dask")
        return _ClusterTable(self, location, schema, options)

    def submit(self, function: Callable[..., Any], first: Any, *others: Any) -> Any:
        """Call `function(first, *others)` on a worker, and return a future of the result.

        Of the arguments, only `first` may itself be a future.
        """
        with self._as_input_error():
            return self._client.submit(_Call(function, others), first, pure=False)

    def result(self, future: Any) -> Any:
        """Wait for a future and return its value, or raise the error that its task met."""
        with self._as_input_error():
            value = self._wait_for(future)
            if isinstance(value, Exception):
                raise value
            return value

    def sum_results(self, table_name: str, futures: list[Any]) -> Any:
        """Return the sum of the futures' results, added in order.

        `futures` is emptied on the way, so that the workers can free each result.
        """

        def results(count: int) -> Iterator[Any]:
            while futures:
                yield self.result(futures.pop(0))
                events.progress(table_name, count - len(futures), count)

        return reduce(add, results(len(futures)))

    def _wait_for(self, future: Any) -> Any:
        idle_since = None
        while True:
            try:
                return future.result(timeout=_POLL_S)
            except TimeoutError:
                if future.done():  # it ended just now, or the task itself timed out
                    return future.result()
            if self._client.nthreads():
                idle_since = None
            elif idle_since is None:
                idle_since = time.monotonic()
                awaited = f"the Dask cluster at {self._address} to have a worker"
                events.info(Topic.TABLES, f"waiting for {awaited}")
            elif time.monotonic() > idle_since + self._timeout_s:
                problem = f"the Dask cluster had no worker for {duration(self._timeout_s)}"
                raise InputError(problem, "start its workers, and run again")

    @contextmanager
    def _as_input_error(self, hint: str = _WORKER_HINT) -> Iterator[None]:
        try:
            yield
        except P2PError:
            raise
        except Exception as error:  # a worker's failure can arrive as any type of exception
            problem = f"the Dask cluster at {self._address} failed"
            raise InputError(f"{problem}: {error!r}", hint, problem) from None


class _Call:
    """A task for a worker: a function with all but its first argument already bound.

    Binding hides the arguments from Dask, which would take our tuples apart looking for tasks.
    An error is returned, not raised, since Dask would write a raised one to the worker's log,
    along with any cell that it quotes.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function = function
        self._arguments = arguments

    def __call__(self, first: Any) -> Any:
        if isinstance(first, Exception):  # the task that this one depends on has failed
            return first
        try:
            return self._function(first, *self._arguments)
        except Exception as error:
            return error


class _ClusterTable(DataTable):
    """A table whose files are read by the cluster's workers."""

    def __init__(self, cluster: Cluster, name: str, schema: Schema, options: ReadOptions) -> None:
        super().__init__(name, schema)
        self._cluster = cluster
        self._location = os.path.abspath(name)
        self._options = options

    @cached_property
    def _sources(self) -> list[Source]:
        # The files are listed only once reading begins, so that the other sites hear of any wait
        # for a worker.
        listing = self._cluster.submit(sources.find, self._location, self._options)
        return list(self._cluster.result(listing))

    def file_name(self, number: int) -> str:
        return self._sources[number].name

    def scan(self, summarise: Callable[[Batch], tuple[M, Batch]]) -> tuple[M, "_RowsOnWorkers"]:
        scans = [
            self._cluster.submit(_scan_file, number, source, self.schema, summarise)
            for number, source in enumerate(self._sources)
        ]
        # If a worker is lost, Dask reads its files again, and they must then have the same rows.
        checksums = self._sum_field(scans, "checksums")
        scans = [
            self._cluster.submit(_check_unchanged, scan, checksum)
            for scan, checksum in zip(scans, checksums, strict=True)
        ]
        total: M = self._sum_field(scans, "summary")
        for warning in self._sum_field(scans, "warnings"):
            events.emit(warning)
        self.losses = self._sum_field(scans, "losses")
        self.losses.report(self.name, self.schema)
        return total, _RowsOnWorkers(self._cluster, self.name, scans)

    def _sum_field(self, scans: list[Any], field: str) -> Any:
        """Add up one field of each `_FileScan`, fetching only that field from the workers."""
        futures = [self._cluster.submit(attrgetter(field), scan) for scan in scans]
        return self._cluster.sum_results(self.name, futures)


class _RowsOnWorkers:
    """Rows held on Dask workers for later passes. Dask rereads those of a lost worker."""

    def __init__(self, cluster: Cluster, name: str, scans: list[Any]) -> None:
        self._cluster = cluster
        self._name = name
        self._scans = scans

    def reduce(self, summarise: Callable[[Batch], M]) -> M:
        futures = [self._cluster.submit(_reduce_kept, scan, summarise) for scan in self._scans]
        total: M = self._cluster.sum_results(self._name, futures)
        return total


class _FileScan(NamedTuple):
    """The result of reading one file, which stays on the worker that read it."""

    summary: Any
    kept: list[Batch]
    warnings: list[Event]  # for the node to show
    losses: RowLosses
    checksums: list[int]  # just one, in a list so that adding them up lists every file's


def _scan_file(
    number: int, source: Source, schema: Schema, summarise: Callable[[Batch], tuple[M, Batch]]
) -> _FileScan:
    total, no_rows = summarise(Batch.empty(schema))
    kept = [no_rows]
    emitted: list[Event | Progress] = []
    table = SourceTable([source], schema, threads=1, first_source=number)
    checksum = 0
    with events.listening(emitted.append):
        for batch in table.batches():
            summary, rows = summarise(batch)
            total = total + summary
            kept.append(rows)
            for array in (batch.values, batch.labels, batch.positions):
                checksum = zlib.crc32(array.tobytes(), checksum)
    warnings = [e for e in emitted if isinstance(e, Event) and e.level >= Level.WARNING]
    return _FileScan(total, kept, warnings, table.losses, [checksum])


def _check_unchanged(scan: _FileScan, checksum: int) -> _FileScan:
    if scan.checksums != [checksum]:
        raise InputError("this site's table changed during the run", "start the node again")
    return scan


def _reduce_kept(scan: _FileScan, summarise: Callable[[Batch], M]) -> M:
    return reduce(add, map(summarise, scan.kept))
