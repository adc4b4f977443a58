"""Where a site's tables are, as its options give them, and opening them for a plan."""

from pathlib import Path
from typing import TYPE_CHECKING

from p2p_gnb.config.schema import Schema
from p2p_gnb.errors import InputError
from p2p_gnb.node.plan import Plan
from p2p_gnb.tables import sources
from p2p_gnb.tables.grid import ReadOptions
from p2p_gnb.tables.reader import SourceTable
from p2p_gnb.tables.recipe import conversions_for
from p2p_gnb.tables.table import DataTable

if TYPE_CHECKING:
    from p2p_gnb.tables.cluster import Cluster


class TableLocations:
    """A site's --data and --test. Each `open` looks for their files afresh, and reads no row.

    If the site serves many studies, its conversions of columns that one does not read are skipped.
    """

    def __init__(
        self,
        data: str | None,
        test: str | None,
        options: ReadOptions,
        dask: str | None = None,
        serves_many: bool = False,
    ) -> None:
        self.data = data
        self.test = test
        self._options = options
        self._dask = dask
        self._serves_many = serves_many
        self._cluster: Cluster | None = None

    def files(self) -> list[Path]:
        return sources.files_at(location for location in (self.data, self.test) if location)

    def check_exist(self) -> None:
        """Raise InputError if a table's files are not on this machine, where they should be."""
        if self.data and not self._dask:
            sources.find(self.data, self._options)
        if self.test and not self._dask:
            sources.find(self.test, self._options._replace(query=None))

    def open(self, plan: Plan, timeout_s: float) -> tuple[DataTable | None, DataTable | None]:
        """Return the table and the test table, or None for one that was not given."""
        options = self._options
        if self._serves_many:
            options = options._replace(convert=tuple(conversions_for(plan.schema, options.convert)))
        if self._dask:
            _refuse_rows_in_memory(plan)
            if not (self._cluster and self._cluster.is_connected):
                from p2p_gnb.tables.cluster import Cluster

                self._cluster = Cluster(self._dask, timeout_s)
        data = self._table(self.data, options, plan.schema)
        return data, self._table(self.test, options._replace(query=None), plan.schema)

    def _table(
        self, location: str | None, options: ReadOptions, schema: Schema
    ) -> DataTable | None:
        if not location:
            return None
        if self._cluster:
            return self._cluster.table(location, options, schema)
        return SourceTable(sources.find(location, options), schema)


def _refuse_rows_in_memory(plan: Plan) -> None:
    if in_memory := [analysis.kind for analysis in plan.analyses.values() if analysis.holds_rows]:
        raise InputError(
            f"a {in_memory[0]} model cannot be fitted with --dask: it needs the rows in this "
            "node's own memory",
            "leave out --dask; the node then reads the table itself, and keeps only the columns "
            "in use",
        )
