"""The lightning-rotreg command."""

import argparse
import sys
from pathlib import Path


def main(args: list[str] | None = None) -> None:
    words = sys.argv[1:] if args is None else args
    try:
        if words[:1] == ["demo"]:
            _demo(words[1:])
        else:
            from lightning_rotreg.experiments.trainer_cli import TrainerCLI

            TrainerCLI(args)
    except (ValueError, OSError) as error:
        # Ours name the cause and the remedy; a traceback would bury them.
        sys.exit(f"lightning-rotreg: error: {error}")


def _demo(words: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="lightning-rotreg demo",
        description="Train on upright digits with and without the callbacks; test on rotated ones.",
    )
    parser.add_argument("--epochs", type=int, default=40, help="epochs for each of the two models (default: 40)")
    parser.add_argument(
        "--plot", type=Path, default=Path("demo.png"), help="where to save the plot (default: demo.png)"
    )
    options = parser.parse_args(words)
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    if not options.plot.parent.is_dir() or options.plot.suffix not in (".png", ".pdf", ".svg"):
        parser.error("--plot must name a .png, .pdf or .svg file in a folder that exists")
    try:
        from lightning_rotreg.experiments.demo import run_demo
    except ModuleNotFoundError as error:
        parser.error(f"{error}. Install the demo extra: in the project's folder, pip install '.[demo]'")
    run_demo(options.epochs, options.plot)
