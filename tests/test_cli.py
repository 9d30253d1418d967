import csv
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Classifier, loader
from lightning.pytorch.cli import LightningCLI
from sklearn.metrics import balanced_accuracy_score

from lightning_rotreg import FilterOrthogonalizationCallback, MultiOrientationTTA, WeightRotationCallback
from lightning_rotreg.cli import main
from lightning_rotreg.experiments.classifier import ImageClassifier

QUIET = ["--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
FLAGS = [
    "--trainer.callbacks+=lightning_rotreg.WeightRotationCallback",
    "--trainer.callbacks.max_angle=90",
    "--trainer.callbacks.exclude=net.0",
    "--trainer.callbacks+=lightning_rotreg.FilterOrthogonalizationCallback",
    "--trainer.callbacks.w_ort=0.1",
    "--trainer.callbacks+=lightning_rotreg.MultiOrientationTTA",
    "--trainer.callbacks.angles=[0, 45]",
    "--trainer.callbacks.include=[net.3]",
    "--trainer.callbacks.plane=[-3, -1]",
    "--trainer.callbacks.reduction=softmax",
]
YAML = """
trainer:
  callbacks:
    - class_path: lightning_rotreg.WeightRotationCallback
      init_args: {max_angle: 90, exclude: net.0}
    - class_path: lightning_rotreg.FilterOrthogonalizationCallback
      init_args: {w_ort: 0.1}
    - class_path: lightning_rotreg.MultiOrientationTTA
      init_args: {angles: [0, 45], include: [net.3], plane: [-3, -1], reduction: softmax}
"""


@pytest.fixture(autouse=True)
def _no_pytest_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["prog"])


def own_cli(args):
    return LightningCLI(Classifier, run=False, args=[*QUIET, "--trainer.max_epochs=1", *args])


@pytest.mark.parametrize("args", [FLAGS, ["--config=config.yaml"]])
def test_the_users_own_cli_and_the_config_that_it_saves(args):
    Path("config.yaml").write_text(YAML)
    cli = own_cli(args)
    cli.trainer.fit(cli.model, loader())
    assert "tta_agreement" in cli.trainer.test(cli.model, loader(), verbose=False)[0]
    rotation, orthogonalization, tta = own_cli(["--config=lightning_logs/version_0/config.yaml"]).trainer.callbacks[:3]
    assert (type(rotation), rotation.settings.max_angle, rotation.settings.exclude) == (
        WeightRotationCallback,
        90,
        ("net.0",),
    )
    assert (type(orthogonalization), orthogonalization.w_ort) == (FilterOrthogonalizationCallback, 0.1)
    assert (type(tta), tta.options.reduction) == (MultiOrientationTTA, "softmax")
    assert tta.options.given == {"angles": (0, 45), "include": ("net.3",), "plane": (-3, -1)}


def test_a_config_entry_and_a_flag_together_are_refused():
    Path("config.yaml").write_text(YAML)
    cli = own_cli(["--config=config.yaml", FLAGS[0]])
    with pytest.raises(ValueError, match="twice"):
        cli.trainer.fit(cli.model, loader())


@pytest.mark.filterwarnings("ignore:The orientations disagree")
def test_fit_validate_test_predict(capsys):
    generator = np.random.default_rng(0)
    labels = (np.arange(60) % 3 == 0).astype(np.uint8)
    images = (generator.random((60, 12, 12)) * (100 + 155 * labels[:, None, None])).astype(np.uint8)
    np.savez(
        "d.npz", train_images=images, train_labels=labels[:, None], test_images=images[:21], test_labels=labels[:21]
    )
    common = [*QUIET, "--data.source=d.npz", "--data.batch_size=8"]
    main(["fit", *common, "--trainer.max_epochs=3", "--model.class_weights=true", *FLAGS[:2], *FLAGS[3:5]])
    (checkpoint,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["lightning_rotreg"]["max_angle"] == 90
    model = ImageClassifier(**{k: v for k, v in torch.load(checkpoint)["hyper_parameters"].items() if k[0] != "_"})
    assert model.loss_weights.tolist() == [0.75, 1.5]

    common += [f"--ckpt_path={checkpoint}", FLAGS[5]]
    main(["validate", *common])
    main(["test", *common])
    printed = capsys.readouterr().out
    main(["predict", *common, "--trainer.callbacks.uncertainty=softmax"])
    (table,) = Path().glob("lightning_logs/*/predictions.csv")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["image"] for row in rows] == list(map(str, range(21)))
    assert 0 <= float(rows[0]["mutual_information"]) <= float(rows[0]["entropy"])
    expected = balanced_accuracy_score(labels[:21], [int(row["predicted"]) for row in rows])
    assert float(re.search(r"test_balanced_accuracy\D+([\d.]+)", printed)[1]) == pytest.approx(expected)
    assert "val_accuracy" in printed


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit", "--data.source=missing.npz"], "is no file or folder"),
        (["test", "--data.source=d.npz"], "random weights"),
    ],
)
def test_errors_are_messages_and_write_nothing(args, message):
    with pytest.raises(SystemExit, match=f"(?s)lightning-rotreg: error: .*{message}"):
        main(args)
    assert not list(Path().iterdir())


@pytest.mark.filterwarnings("ignore:The orientations disagree")
def test_the_demo(capsys, monkeypatch):
    monkeypatch.setattr("lightning_rotreg.experiments.demo._ANGLES", [0])
    main(["demo", "--epochs", "4"])
    rotated = {
        name: float(score) for name, score in re.findall(r"(\w[\w +]*?) +[\d.]+% +([\d.]+)%", capsys.readouterr().out)
    }
    assert rotated["weight rotation + TTA"] > rotated["plain"] + 15
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")
