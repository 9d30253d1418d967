"""Time us and our peers, write one CSV per suite, and redraw docs/performance.md. Run it on an idle machine."""

import argparse
import csv
import gc
import logging
import platform
import re
import warnings
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed import functions, training, tta
from benchmarks.speed.report import RESULTS, redraw

SUITES = {
    "tta": tta.measure,
    "training": training.measure,
    "scaling": tta.measure_scaling,
    "counts": tta.measure_counts,
    "functions": functions.measure,
}


def hardware(device: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{named[1] if named else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"
    return (
        f"{torch.cuda.get_device_name()} with {cpu}"
        if device == "cuda"
        else f"{cpu}, {torch.get_num_threads()} threads"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="*", choices=list(SUITES), default=list(SUITES), help="none: only redraw")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "torchvision", "lightning", "kornia", "ttach"))
    gc.freeze()  # Or each collection between contenders would walk through all that was imported.
    RESULTS.mkdir(parents=True, exist_ok=True)
    for suite in args.suites:
        rows = []
        for row in SUITES[suite](args.device, args.repeats):
            print(*row.values(), sep=", ", flush=True)
            rows.append(row | {"hardware": hardware(args.device), "versions": versions})
        with (RESULTS / f"{suite}_{args.device}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    redraw()


main()
