"""fit, validate, test and predict: LightningCLI over the reference classifier."""

from typing import override

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_rotreg.experiments.classifier import ImageClassifier
from lightning_rotreg.experiments.data import ImageData
from lightning_rotreg.experiments.predictions import PredictionsCSV


class TrainerCLI(LightningCLI):
    def __init__(self, args: list[str] | None) -> None:
        super().__init__(
            ImageClassifier,
            ImageData,
            args=args,
            trainer_defaults={"max_epochs": 30, "log_every_n_steps": 10},
            parser_kwargs={
                "prog": "lightning-rotreg",
                "description": "Train and test an image classifier. With no data, try `lightning-rotreg demo`.",
            },
        )

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name in ("image_shape", "class_counts"):
            parser.link_arguments(f"data.{name}", f"model.{name}", apply_on="instantiate")

    @override
    def before_instantiate_classes(self) -> None:
        if self.subcommand != "fit" and self.config[self.subcommand].get("ckpt_path") is None:
            raise ValueError(f"{self.subcommand} would run on random weights. Pass the --ckpt_path that fit wrote.")

    def before_predict(self) -> None:
        self.trainer.callbacks.append(PredictionsCSV())  # type: ignore[attr-defined]
