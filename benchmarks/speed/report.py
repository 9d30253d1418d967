"""The tables of docs/performance.md."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.pages import DOCS, filled, read_rows, table

RESULTS = DOCS.parent / "benchmarks" / "results" / "speed"
CASE = ["Net", "Pixels", "Batch", "Batches"]


def _cases(name: str) -> dict[tuple, dict[str, dict]]:
    cases = defaultdict(dict)
    for row in read_rows(RESULTS / f"{name}.csv"):
        cases[tuple(row[key] for key in ("net", "pixels", "batch", "batches"))][row["contender"]] = row
    return cases


def _seconds(row: dict) -> float:
    return float(row["median_s"])


def _machine(name: str) -> str:
    rows = read_rows(RESULTS / f"{name}.csv")
    if not rows:
        return ""
    peak = f"; measured peak {rows[0]['peak_gflops']} GFLOP/s" if "peak_gflops" in rows[0] else ""
    return f"\n\nMedians of {rows[0]['repeats']}. {rows[0]['hardware']}{peak}. {rows[0]['versions']}."


def _tta(device: str) -> str:
    rows, gains = [], []
    for case, runs in _cases(f"tta_{device}").items():
        ours, peer = runs["ours"], min(runs["torchvision"], runs["kornia"], key=_seconds)
        gains.append(_seconds(peer) / _seconds(ours))
        tuned = runs.get("torchvision, tuned")
        rows.append(
            [
                *case,
                f"{_seconds(ours):.2f}",
                f"**{gains[-1]:.2f}**",
                f"{_seconds(tuned) / _seconds(ours):.2f}" if tuned else "",
                f"{_seconds(runs['ttach, 4 views']) / _seconds(runs['ours, 4 views']):.2f}",
                f"{float(ours['share_of_peak']):.0%} / {float(peer['share_of_peak']):.0%}",
                f"{ours['peak_mib']} / {peer['peak_mib']}",
            ]
        )
    header = [
        *CASE,
        "Ours (s)",
        "× faster peer",
        "× tuned peer",
        "× ttach, 4 views",
        "Of peak, ours / peer",
        "MiB, ours / peer",
    ]
    summary = f"\n\nGeometric mean **{geometric_mean(gains):.2f}×**; worst case {min(gains):.2f}×." if gains else ""
    return table(header, rows) + summary + _machine(f"tta_{device}")


def _training(device: str) -> str:
    names = ["rotation", "rotation, bilinear", "orthogonalization", "RandomRotation"]
    rows = [
        [
            *case,
            f"{1000 * _seconds(runs['plain']) / int(case[3]):.1f}",
            *(f"{float(runs[n]['over_first']) - 1:+.0%}" for n in names),
        ]
        for case, runs in _cases(f"training_{device}").items()
    ]
    header = [*CASE, "Plain step (ms)", "Rotation", "Bilinear", "Orthogonalization", "RandomRotation"]
    return table(header, rows) + _machine(f"training_{device}")


def parts() -> dict[str, str]:
    scaling = [
        [row["contender"], f"{_seconds(row):.2f}", row["peak_mib"]] for row in read_rows(RESULTS / "scaling_cpu.csv")
    ]
    calls = [
        [row["contender"], f"{1000 * _seconds(row) / int(row['batches']):.2f}"]
        for row in read_rows(RESULTS / "functions_cpu.csv")
    ]
    return {
        **{
            f"{name}_{device}": draw(device)
            for name, draw in (("tta", _tta), ("training", _training))
            for device in ("cpu", "cuda")
        },
        "scaling": table(["Slim VGG-16, 64 px, batch 16", "Seconds", "Peak MiB"], scaling),
        "functions": table(["Call", "ms"], calls),
    }


def redraw() -> None:
    page = DOCS / "performance.md"
    page.write_text(filled(page, parts()), encoding="utf-8")
