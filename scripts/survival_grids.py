"""What a coarse grid and min_count cost a survival curve. Usage: survival_grids.py LUNG.csv

The table is the lung data of R's survival package. It is dealt to three sites on this machine.
"""

import csv
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import COMMAND

SETTINGS = """
schema:
  label: {{name: status, reference: 1}}
  classes: [1, 2]
  features: [time, {{name: sex, categories: [1, 2]}}]
model: {{kind: kaplan-meier, time: time, by: sex, times: {{every: {every}, until: 1080}}}}
privacy: {{min_count: {least}}}
"""
DAY = 360


def figures(table: str, every: int, least: int) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "c.yaml")).write_text(SETTINGS.format(every=every, least=least))
        command = [*COMMAND, "local", "--data", table, "--config", config, "--out", folder]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        with Path(folder, "peer-1/table.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["group"] == "all"]
    day, survival = [(r["time"], float(r["survival"])) for r in rows if int(r["time"]) <= DAY][-1]
    median, test = re.findall(r"(?s)\nall +\d+ +\d+ +(\S+).*chi-square (\S+)", said)[0]
    return [len(rows), f"{survival:.3f} at {day}", median, f"{float(test):.2f}"]


if __name__ == "__main__":
    print("every, min_count, intervals, survival, median, log-rank", flush=True)
    for grid in [(1, 1), (30, 1), (90, 1), (180, 1), (1, 3), (1, 5), (1, 10)]:
        print(*grid, *figures(sys.argv[1], *grid), sep=", ", flush=True)
