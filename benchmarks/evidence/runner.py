"""Run the experiments that have no row yet, then redraw docs/results.md from all rows."""

import argparse
import csv
import json
import logging
import multiprocessing
import time
import warnings
from functools import partial
from pathlib import Path

import torch

from benchmarks.evidence.arms import Arm
from benchmarks.evidence.scoring import evaluate
from benchmarks.evidence.tasks import TASKS
from benchmarks.evidence.training import train
from benchmarks.pages import DOCS, read_rows

RESULTS = Path(__file__).parents[1] / "results" / "evidence"
SCORES = [f"{split}_{kind}" for split in ("val", "test") for kind in ("upright", "weight_tta", "image_tta")]
COLUMNS = ["arm", "seed", "epochs", *SCORES, "device", "torch", "seconds", "details"]


def run(job: tuple[str, str, int, int], folder: Path, device: str) -> tuple[str, dict]:
    name, arm, seed, epochs = job
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    task, start = TASKS[name], time.perf_counter()
    data = {split: tuple(tensor.to(device) for tensor in pair) for split, pair in task.data(folder).items()}
    model, details = train(task, Arm.parse(arm), seed, data["train"], epochs, device)
    row = {"arm": arm, "seed": seed, "epochs": epochs, "device": device, "torch": torch.__version__}
    for split in ("val", "test"):
        scores, more = evaluate(model, task, arm, split, *data[split])
        row |= scores
        details |= more
    seconds = round(time.perf_counter() - start)
    return name, row | {"seconds": seconds, "details": json.dumps(details, separators=(",", ":"))}


def pending(name: str, results: Path, full: bool) -> list[tuple[str, str, int, int]]:
    task, rows = TASKS[name], read_rows(results / f"{name}.csv")
    done = {(name, row["arm"], int(row["seed"]), int(row["epochs"])) for row in rows}
    epochs = task.full_epochs if full else task.epochs
    # Seed by seed, so that an interrupted run leaves paired rows.
    jobs = [(name, arm, seed, epochs) for seed in range(10) for arm, seeds in task.arms.items() if full or seed < seeds]
    return [job for job in jobs if job not in done]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="folder with the data sets; without it, only redraw")
    parser.add_argument(
        "--tasks", nargs="+", choices=list(TASKS), default=list(TASKS), metavar="TASK", help=", ".join(TASKS)
    )
    parser.add_argument("--full", action="store_true", help="long schedules and 10 seeds; give it its own --results")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, default=2, help="runs at a time, on one core each")
    parser.add_argument("--results", type=Path, default=RESULTS, help="folder of the CSV files")
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    jobs = [job for name in args.tasks for job in pending(name, args.results, args.full)] if args.data else []
    if jobs:
        with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
            finished = pool.imap_unordered(partial(run, folder=args.data, device=args.device), jobs)
            for count, (name, row) in enumerate(finished, 1):
                with (args.results / f"{name}.csv").open("a", newline="") as file:
                    writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
                    if not file.tell():
                        writer.writeheader()
                    writer.writerow(row)
                print(f"{count}/{len(jobs)} {name}, {row['arm']}, seed {row['seed']}: {row['seconds']} s", flush=True)

    from benchmarks.evidence.report import redraw  # The workers need no plotting library.

    redraw(args.results, DOCS if args.results == RESULTS else args.results)
