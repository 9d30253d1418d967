"""The tables of docs/results.md."""

from pathlib import Path

import numpy as np

from benchmarks.evidence import figures
from benchmarks.evidence.rows import Rows, errors, interval, mean, paired
from benchmarks.evidence.tasks import ADAM, CAUSES, CONTEST, PAPER, TASKS, TRIALS, W_ORT
from benchmarks.pages import DOCS, filled, table

NAMES = {
    "breast": "BreastMNIST",
    "blood": "Blood cells",
    "rotated_mnist": "Rotated MNIST",
    "pretrained": "Pretrained ResNet-18",
    "segmentation": "White-cell masks",
}
LABELS = dict(
    zip(
        PAPER,
        ["None", "Input", "Weights, bilinear", "Both, bilinear", "Weights, harmonic", "Both, harmonic"],
        strict=True,
    )
)
# Gayer and Sheshkus's errors at w_ort 0, 0.01, 0.05 and 0.1.
PUBLISHED = {
    "lenet1_mnist": (0.402, 0.379, 0.360, 0.368),
    "lenet2_mnist": (0.366, 0.355, 0.354, 0.353),
    "lenet3.5_mnist": (0.361, 0.359, 0.356, 0.353),
    "resnet25_mnist": (),
    "lenet1_cifar": (22.09, 21.56, 21.59, 21.54),
    "lenet2_cifar": (18.49, 18.14, 18.30, 18.15),
    "lenet3.5_cifar": (17.08, 17.33, 17.59, 17.53),
    "resnet25_cifar": (),
}


def _digits(name: str) -> int:
    return 2 if "mnist" in name or name == "segmentation" else 1


def _arms_table(name: str, rows: Rows) -> str:
    digits, lines = _digits(name), []
    for arm in PAPER:
        if rows.arms[arm]:
            scores = [
                interval(rows.column(arm, f"test_{kind}"), digits) for kind in ("upright", "weight_tta", "image_tta")
            ]
            both = [interval(rows.column(arm, "both_tta"), digits)] * bool(rows.task.curves)
            gaps = [
                paired(rows.column(arm, "test_upright"), rows.column("input=180", "test_upright"), digits),
                paired(rows.own_tta(arm), rows.own_tta("input=180"), digits),
            ]
            lines.append(
                [LABELS[arm], len(rows.arms[arm]), *scores, *both, *(["", ""] if arm == "input=180" else gaps)]
            )
    header = [
        "Rotation in training",
        "Seeds",
        "Upright",
        "Weight TTA",
        "Image TTA",
        *["Both TTAs"] * bool(rows.task.curves),
    ]
    return table([*header, "Upright − Input's", "Own TTA − Input's"], lines)


def _contest(all_rows: dict[str, Rows], tuned: bool) -> str:
    lines, ratios = [], []
    for name, sides in CONTEST.items():
        rows, digits = all_rows[name], _digits(name)
        theirs, ours = map(rows.best_on_validation, sides) if tuned else ("input=180", "weights=180")
        if not (ours and theirs and rows.arms[ours] and rows.arms[theirs]):
            lines.append([NAMES[name], "not run", *[""] * (6 if tuned else 4)])
            continue
        seeds = rows.arms[ours].keys() & rows.arms[theirs].keys()
        first, second = ({seed: rows.own_tta(arm)[seed] for seed in seeds} for arm in (ours, theirs))
        ratios.append(mean(errors(first)) / mean(errors(second)) - 1)
        chosen = [f"`{ours}`", f"`{theirs}`"] * tuned
        scores = [
            interval(first, digits),
            interval(second, digits),
            paired(first, second, digits),
            f"{ratios[-1]:+z.0%}",
        ]
        lines.append([NAMES[name], len(seeds), *chosen, *scores])
    header = [
        "Task",
        "Seeds",
        *["Our choice", "Their choice"] * tuned,
        "Ours",
        "Input rotation",
        "Difference",
        "Our errors",
    ]
    return table(header, lines) + (f"\n\nMean change in errors: **{np.mean(ratios):+z.0%}**." if ratios else "")


def _against_default(all_rows: dict[str, Rows]) -> str:
    arms = [*TRIALS, *CONTEST["breast"][1][1:], "weights=180 w_ort=0.1"]
    lines = [
        [
            f"`{arm}`",
            *(
                paired(all_rows[n].own_tta(arm, "val"), all_rows[n].own_tta("weights=180", "val"), _digits(n))
                for n in NAMES
            ),
        ]
        for arm in arms
    ]
    return table(["Arm", *NAMES.values()], lines)


def _causes(all_rows: dict[str, Rows]) -> str:
    def change(name: str, arm: str) -> str:
        rows = all_rows[name]
        return paired(rows.own_tta(arm, "val"), rows.own_tta("input=180", "val"), _digits(name))

    names = [name for name in NAMES if any(map(all_rows[name].arms.get, CAUSES))]
    lines = [[f"`{arm}`", *(change(name, arm) for name in names)] for arm in ("weights=180", "turns=4", *CAUSES)]
    return table(["Arm", *map(NAMES.get, names)], lines if names else [])


def _orthogonalization(all_rows: dict[str, Rows]) -> str:
    lines = []
    for name, published in PUBLISHED.items():
        rows = all_rows[name]
        base, *others = (errors(rows.column(arm, "test_upright")) for arm in W_ORT)
        theirs = " / ".join(f"{error:#.{3 if error < 1 else 4}g}" for error in published)
        lines.append(
            [
                f"`{name}`",
                len(base) or "not run",
                interval(base, 2),
                *(paired(other, base, 2) for other in others),
                theirs,
            ]
        )
    return table(
        ["Task", "Seeds", "Error (%) at 0", "Change at 0.01", "At 0.05", "At 0.1", "The authors' four errors"], lines
    )


def _adam(all_rows: dict[str, Rows]) -> str:
    lines = []
    for name in ("lenet1_mnist", "lenet1_cifar"):
        rows = all_rows[name]
        base = errors(rows.column(ADAM[0], "val_upright"))
        for arm in filter(rows.arms.get, ADAM):
            found = errors(rows.column(arm, "val_upright"))
            final = np.mean([[curve[-1] for curve in run.values()] for run in rows.details(arm, "longest_projection")])
            change = paired(found, base, 2) if arm != ADAM[0] else ""
            lines.append(
                [f"`{name}`", arm.partition("w_ort=")[2] or 0, len(found), interval(found, 2), change, f"{final:.2f}"]
            )
    return table(
        ["Task", "w_ort", "Seeds", "Validation error (%)", "Change", "Longest projection, mean of layers"], lines
    )


def _uncertainty(all_rows: dict[str, Rows], keys: dict[str, str], arms: list[str]) -> str:
    lines = []
    for name, label in NAMES.items():
        for arm in arms:
            if runs := all_rows[name].details(arm, "uncertainty"):
                cells = [interval({seed: run[key] for seed, run in enumerate(runs)}, 3) for key in keys.values()]
                lines.append([label, *[LABELS[arm]] * (len(arms) > 1), *cells])
    return table(["Task", *["Rotation in training"] * (len(arms) > 1), *keys], lines)


def _budget(all_rows: dict[str, Rows]) -> str:
    lines = []
    for name, rows in all_rows.items():
        runs = [run for seeds in rows.arms.values() for run in seeds.values()]
        task, planned = rows.task, sum(rows.task.arms.values())
        devices = " and ".join(sorted({run["device"] for run in runs}))
        lines.append(
            [
                f"`{name}`",
                task.metric,
                f"{task.epochs} ({task.full_epochs})",
                task.batch_size,
                task.lr,
                f"{len(runs)} of {planned}",
                devices,
            ]
        )
    return table(["Task", "Metric", "Epochs (`--full`)", "Batch", "Peak rate", "Runs done", "On"], lines)


def parts(all_rows: dict[str, Rows]) -> dict[str, str]:
    auroc = {
        "Upright softmax": "auroc_upright_softmax",
        "TTA softmax": "auroc_tta_softmax",
        **{
            name.replace("_", " ").capitalize(): f"auroc_{name}"
            for name in ("entropy", "mutual_information", "spread", "agreement")
        },
    }
    calibration = {
        "ECE, upright": "ece_upright",
        "ECE, TTA": "ece_tta",
        "NLL, upright": "nll_upright",
        "NLL, TTA": "nll_tta",
    }
    return {
        **{name: _arms_table(name, all_rows[name]) for name in (*NAMES, "unseen_angles", "pretrained_long")},
        "causes": _causes(all_rows),
        "defaults": _contest(all_rows, tuned=False),
        "tuned": _contest(all_rows, tuned=True),
        "trials": _against_default(all_rows),
        "orthogonalization": _orthogonalization(all_rows),
        "adam": _adam(all_rows),
        "auroc": _uncertainty(all_rows, auroc, ["weights=180"]),
        "calibration": _uncertainty(all_rows, calibration, ["weights=180"]),
        "kappa": _uncertainty(all_rows, {"Agreement": "agreement", "Kappa": "kappa"}, ["none", "weights=180"]),
        "budget": _budget(all_rows),
    }


def redraw(results: Path, into: Path) -> None:
    all_rows = {name: Rows(results, name) for name in TASKS}
    pictures = figures.draw_all(all_rows, into)
    (into / "results.md").write_text(filled(DOCS / "results.md", parts(all_rows) | pictures), encoding="utf-8")
