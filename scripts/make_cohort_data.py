"""Write the three tables that docs/observational.md uses: ana.csv, ben.csv and cleo.csv.

Every patient is made up, from a fixed seed. The drug lowers the odds of death by 30%, but is given
to the sickest, so it looks harmful until that is allowed for. Albumin is missing more often in
those who lived. Give a number to make that many patients in all, in place of 3,000.
"""

import csv
import sys
from pathlib import Path

import numpy as np

# Each hospital's share of the patients, and what it adds to the log-odds of the drug and of death.
HOSPITALS = {"ana": (0.45, 0.4, 0.3), "ben": (0.3, -0.5, -0.4), "cleo": (0.25, 0.0, 0.0)}
PATIENTS_IN_A_WARD = 50
FOLLOW_UP_DAYS = 365


def make_patients(
    rng: np.random.Generator, size: int, drug_shift: float, death_shift: float
) -> dict[str, list[object]]:
    """Return one hospital's table, as a list of values for each column."""

    def happens(log_odds: np.ndarray) -> np.ndarray:
        return rng.logistic(size=size) < log_odds

    ward = rng.integers(1, max(size // PATIENTS_IN_A_WARD, 2) + 1, size)
    age = np.clip(rng.normal(64, 14, size), 18, 99).round()
    age = np.where(rng.random(size) < 0.01, 17, age)
    is_male = rng.random(size) < 0.55
    stage = np.digitize(rng.normal(0.02 * (age - 64), 1), [-0.3, 0.8])
    has_diabetes = happens(-1.2 + 0.02 * (age - 64))
    pressure = rng.normal(85 - 5 * stage, 15).round()
    albumin = rng.normal(38 - 2 * stage - 0.05 * (age - 64), 4.5).round(1)
    has_drug = happens(drug_shift - 1 + 0.8 * stage + 0.4 * has_diabetes - 0.02 * (pressure - 80))

    risk = 0.035 * (age - 64) + 0.7 * stage + 0.3 * has_diabetes + 0.2 * is_male
    risk += 0.0006 * (pressure - 90) ** 2 - 0.05 * (albumin - 36) + np.log(0.7) * has_drug
    risk += death_shift + rng.normal(0, 0.3, ward.max() + 1)[ward]
    # A log-logistic time, so that the odds of death by any day are proportional.
    end = FOLLOW_UP_DAYS * np.exp(rng.logistic(size=size) + 2 - risk)
    has_died = end <= FOLLOW_UP_DAYS
    is_unmeasured = happens(-1.6 + 0.9 * ~has_died - 0.3 * stage)
    columns = {
        "ward": ward,
        "age": age.astype(int),
        "sex": np.where(is_male, "M", "F"),
        "stage": np.array(["I", "II", "III"])[stage],
        "diabetes": has_diabetes.astype(int),
        "pressure": pressure.astype(int),
        "albumin": np.where(is_unmeasured, "", albumin.astype(str)),
        "drug": np.where(has_drug, "yes", "no"),
        "days": np.ceil(np.minimum(end, FOLLOW_UP_DAYS)).astype(int),
        "died": np.where(has_died, "yes", "no"),
        "sampling_weight": rng.choice([1, 1.5, 2], size),
    }
    return {name: values.tolist() for name, values in columns.items()}


def main(patients: str = "3000") -> None:
    """Write the tables into the current folder, unless one of them is there already."""
    paths = {hospital: Path(f"{hospital}.csv") for hospital in HOSPITALS}
    for path in paths.values():
        if path.exists():
            sys.exit(f"{path} exists already. Delete it, or run this script in an empty folder.")

    rng = np.random.default_rng(2)
    for hospital, (share, drug_shift, death_shift) in HOSPITALS.items():
        size = round(share * int(patients))
        columns = make_patients(rng, size, drug_shift, death_shift)
        with paths[hospital].open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
        print(f"{paths[hospital]}: {size:,} made-up patients")


if __name__ == "__main__":
    main(*sys.argv[1:])
