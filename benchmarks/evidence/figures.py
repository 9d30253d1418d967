"""The plots of docs/results.md. Bands and bars are 95% intervals over seeds."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.evidence.rows import Rows, half_width
from benchmarks.evidence.scoring import COUNTS
from benchmarks.evidence.tasks import SWEEP, W_ORT
from benchmarks.pages import read_rows
from benchmarks.speed.report import RESULTS as SPEED

ANGLES = np.arange(16) * 22.5


def _band(axes: Axes, x, runs: list, label: str, **style) -> None:
    if runs:
        middle, width = np.mean(runs, 0), np.array([half_width(list(column)) for column in zip(*runs, strict=True)])
        (line,) = axes.plot(x, middle, label=label, marker=".", **style)
        low, high = (middle - width).clip(0, 100), (middle + width).clip(0, 100)
        axes.fill_between(x, low, high, alpha=0.15, color=line.get_color(), linewidth=0)


def _panels(titles: list[str], xlabel: str, ylabel: str, **sharing) -> tuple[Figure, list[Axes]]:
    figure = Figure((max(3.6 * len(titles), 5.5), 3.2), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False, **sharing)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel=xlabel)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(ylabel)
    return figure, panels


def by_angle(rows: Rows, arms: dict[str, str]) -> Figure:
    figure, panels = _panels(list(arms), "Angle (degrees)", "Accuracy (%)", sharey=True)
    for axes, arm in zip(panels, arms.values(), strict=True):
        _band(axes, ANGLES, rows.details(arm, "by_image_angle"), "input rotated")
        _band(axes, ANGLES, rows.details(arm, "by_weight_angle"), "weights rotated")
        axes.set_xticks(range(0, 361, 90))
    return figure


def by_range(rows: Rows) -> Figure:
    figure, panels = _panels(["Upright", "With its own TTA"], "max_angle (degrees)", "Accuracy (%)", sharey=True)
    for axes, with_tta in zip(panels, (False, True), strict=True):
        for label, pattern in (
            ("input", "input={}"),
            ("weights", "weights={}"),
            ("weights, bilinear", "weights={} method=bilinear"),
        ):
            arms = [pattern.format(angle) for angle in SWEEP]
            points = [rows.column("none", "test_upright")]
            points += [rows.own_tta(arm) if with_tta else rows.column(arm, "test_upright") for arm in arms]
            seeds = sorted(set.intersection(*map(set, points)))
            _band(axes, [0, *SWEEP], [[point[seed] for point in points] for seed in seeds], label)
    return figure


def by_count(all_rows: dict[str, Rows]) -> Figure:
    figure, panels = _panels(["BreastMNIST", "Rotated MNIST", "Rotated MNIST"], "Orientations", "Score (%)")
    timings = {row["contender"]: float(row["median_s"]) for row in read_rows(SPEED / "counts_cpu.csv")}
    for kind, arm in (("image", "input=180"), ("weight", "weights=180")):
        for axes, name in zip(panels, ("breast", "rotated_mnist"), strict=False):
            _band(axes, COUNTS, all_rows[name].details(arm, f"by_{kind}_count"), f"{kind} TTA")
            axes.set_xscale("log", base=2)
            axes.set_xticks(COUNTS, map(str, COUNTS))
        if timings:
            seconds = [timings[f"{kind} TTA, {count}"] for count in COUNTS]
            _band(panels[2], seconds, all_rows["rotated_mnist"].details(arm, f"by_{kind}_count"), f"{kind} TTA")
    panels[2].set_xlabel("CPU seconds for 1,200 images")
    return figure


def projections(rows: Rows) -> Figure:
    figure, panels = _panels([f"Layer {number}" for number in (2, 12, 25)], "Epoch", "Longest projection")
    for axes, number in zip(panels, ("2", "12", "25"), strict=True):
        for arm in W_ORT:
            curves = [run[number] for run in rows.details(arm, "longest_projection")]
            _band(axes, range(1, rows.epochs + 1), curves, "w_ort=0" if arm == "none" else arm)
    return figure


def draw_all(all_rows: dict[str, Rows], into: Path) -> dict[str, str]:
    """Save each plot that has data, and return the Markdown that shows it."""
    mnist_arms = {
        "Input rotation": "input=180",
        "Both, bilinear": "input=180 weights=180 method=bilinear",
        "Weights, harmonic": "weights=180",
    }
    drawn = {
        "six_nine": ("Accuracy on 6 against 9, by angle", by_angle(all_rows["six_nine"], {"6 against 9": "none"})),
        "mnist_angles": ("Accuracy on rotated MNIST, by angle", by_angle(all_rows["rotated_mnist"], mnist_arms)),
        "cifar_range": ("Accuracy on CIFAR-10, by max_angle", by_range(all_rows["upright_cifar"])),
        "counts": ("Score by number of orientations and by time", by_count(all_rows)),
        "projections": ("Longest projection over training", projections(all_rows["resnet25_mnist"])),
    }
    (into / "images").mkdir(exist_ok=True)
    links = {}
    for name, (caption, figure) in drawn.items():
        links[f"plot.{name}"] = "Not run."
        if figure.axes[0].lines:
            figure.axes[0].legend()
            figure.savefig(into / "images" / f"{name}.png", dpi=100, metadata={"Software": None})
            links[f"plot.{name}"] = f"![{caption}](images/{name}.png)"
    return links
