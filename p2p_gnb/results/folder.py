"""A result folder. An earlier run's files are moved aside, and only once there are new ones."""

import time
from collections.abc import Iterable
from pathlib import Path

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.results import receipt
from p2p_gnb.results.receipt import Receipt

MODEL, METRICS = receipt.SIGNED_FILES
LOCAL_METRICS = "local-metrics.json"
REPORT = "report.html"
LOG = "node.log"
_RESULTS = (MODEL, METRICS, LOCAL_METRICS, REPORT, receipt.NAME)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.claimed = path, False
        with files.explained("create the folder", path):
            path.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, data: bytes) -> None:
        files.write(self.path / name, data)

    def start_log(self, resuming: bool) -> Path:
        if not resuming:
            self.set_aside([LOG])
        return self.path / LOG

    def claim(self, unsigned: Receipt) -> None:
        """Make this the folder of a run. Its receipt marks it so, should the peer be restarted."""
        self.claimed = True
        try:
            if Receipt.load(self.path).run == unsigned.run:
                return
        except InputError:
            pass
        self.set_aside(_RESULTS)
        self.write(receipt.NAME, unsigned.dump())

    def set_aside(self, names: Iterable[str]) -> None:
        """Move files to previous/TIME/, where TIME is when their run wrote its model."""
        present = [self.path / name for name in names if (self.path / name).exists()]
        if not present:
            return
        with files.explained("move earlier results in", self.path):
            dated = self.path / MODEL if (self.path / MODEL).exists() else present[0]
            stamp = time.strftime("%Y-%m-%dT%H-%M-%SZ", time.gmtime(dated.stat().st_mtime))
            target, tries = self.path / "previous" / stamp, 1
            while any((target / path.name).exists() for path in present):
                target, tries = target.with_name(f"{stamp}-{tries + 1}"), tries + 1
            target.mkdir(parents=True, exist_ok=True)
            for path in present:
                path.rename(target / path.name)
