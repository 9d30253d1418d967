"""The rows of one task, and the statistics on them."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.evidence.arms import Arm
from benchmarks.evidence.tasks import TASKS
from benchmarks.pages import read_rows

BySeed = dict[int, float]


class Rows:
    """The runs of one task at its longest schedule in the file, by arm and seed."""

    def __init__(self, folder: Path, name: str) -> None:
        rows = read_rows(folder / f"{name}.csv")
        self.task = TASKS[name]
        self.epochs = max((int(row["epochs"]) for row in rows), default=0)
        self.arms: dict[str, dict[int, dict]] = defaultdict(dict)
        for row in rows:
            if int(row["epochs"]) == self.epochs:
                self.arms[row["arm"]][int(row["seed"])] = row | json.loads(row["details"])

    def column(self, arm: str, key: str) -> BySeed:
        return {seed: float(row[key]) for seed, row in self.arms[arm].items() if row.get(key, "") != ""}

    def own_tta(self, arm: str, split: str = "test") -> BySeed:
        """Weight TTA for an arm that trained with weight rotation, else image TTA."""
        return self.column(arm, f"{split}_{'weight' if Arm.parse(arm).rotates_weights else 'image'}_tta")

    def details(self, arm: str, key: str) -> list:
        return [row[key] for row in self.arms[arm].values() if key in row]

    def best_on_validation(self, arms: list[str]) -> str | None:
        """Compared on the seeds that all of them have."""
        scores = {arm: self.own_tta(arm, "val") for arm in arms}
        seeds = set.intersection(*map(set, scores.values()))
        return max(arms, key=lambda arm: sum(scores[arm][seed] for seed in seeds)) if seeds else None


def mean(values: BySeed) -> float:
    return float(np.mean(list(values.values())))


def half_width(values: list[float]) -> float:
    """Of Student's 95% interval for the mean."""
    return float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else 0.0


def interval(values: BySeed, digits: int = 1, sign: str = "") -> str:
    if not values:
        return ""
    width = f" ± {half_width(list(values.values())):.{digits}f}" if len(values) > 1 else ""
    return f"{mean(values):{sign}z.{digits}f}{width}"


def paired(first: BySeed, second: BySeed, digits: int = 1) -> str:
    return interval({seed: first[seed] - second[seed] for seed in first if seed in second}, digits, "+")


def errors(scores: BySeed) -> BySeed:
    return {seed: 100 - score for seed, score in scores.items()}
