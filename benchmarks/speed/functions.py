"""The plain functions, the module and the command, each on a small and a large input."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.speed.harness import build, race
from lightning_rotreg import OrientationEnsemble, inspect_model, orthogonalize_, rotate_filters, rotated


def _enter(net: torch.nn.Module) -> None:
    with rotated(net, 30):
        pass


def _times(count: int, function) -> None:
    for _ in range(count):
        function()


def measure(device: str, repeats: int) -> Iterator[dict]:
    calls = {}
    for shape in ((16, 8, 5, 5), (512, 512, 3, 3)):
        weight, size = torch.randn(shape, device=device), "x".join(map(str, shape))
        calls[f"rotate_filters, {size}"] = 50, partial(rotate_filters, weight, 30)
        calls[f"rotate_filters, bilinear, {size}"] = 50, partial(rotate_filters, weight, 30, method="bilinear")
        calls[f"orthogonalize_, {size}"] = 50, partial(orthogonalize_, weight, 0.01)
    for name, shape in (("LeNet 1.0", (32, 3, 28, 28)), ("U-Net", (1, 3, 256, 256))):
        net, images = build(name).eval().to(device), torch.rand(shape, device=device)
        case, count = f"{name}, {'x'.join(map(str, shape))}", 20 if "LeNet" in name else 1
        calls[f"rotated, entering and leaving, {name}"] = 50, partial(_enter, net)
        calls[f"inspect_model, {case}"] = count, partial(inspect_model, net, images)
        for label, options in (
            ("", {}),
            (" with uncertainty", {"uncertainty": "softmax"}),
            (", fast=False", {"fast": False}),
        ):
            ensemble = OrientationEnsemble(net, max_angle=180, method="harmonic", **options)
            calls[f"OrientationEnsemble{label}, {case}"] = count, partial(ensemble, images)
    with torch.no_grad():
        for _, call in calls.values():
            call()
        timings = race({name: partial(_times, *call) for name, call in calls.items()}, repeats, device)
    for name, timing in timings.items():
        yield {"contender": name, "batches": calls[name][0]} | timing

    commands = {
        "start: import lightning.pytorch.cli, for comparison": ["-c", "import lightning.pytorch.cli"],
        "start: lightning-rotreg fit --help": ["-m", "lightning_rotreg", "fit", "--help"],
        "start: lightning-rotreg demo --help": ["-m", "lightning_rotreg", "demo", "--help"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    starts = {name: partial(run, [sys.executable, *words]) for name, words in commands.items()}
    for name, timing in race(starts, repeats, "cpu").items():
        yield {"contender": name, "batches": 1} | timing
