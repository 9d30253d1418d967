"""An arm is one way to train, written as in the result files: "weights=180 method=bilinear input=180"."""

import random
from dataclasses import dataclass, fields

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_rotreg import FilterOrthogonalizationCallback, WeightRotationCallback, matrices


@dataclass(frozen=True)
class Arm:
    input: float = 0  # Largest angle of per-sample input rotation.
    fill: str = "zeros"
    resample: str = "bilinear"
    shared: int = 0  # The images of a batch share one angle, as rotated weights do.
    weights: float = 0  # Largest angle of weight rotation.
    turns: int = 0  # Draw weight angles from this many fixed ones.
    method: str = "harmonic"
    schedule: str = ""  # One of `Scheduled`'s.
    flip: int = 0  # Mirrors the weights if they rotate, else the input.
    freeze: int = 0  # BatchNorm uses its running statistics for the last quarter of training.
    w_ort: float = 0
    optimizer: str = "sgd"

    @classmethod
    def parse(cls, text: str) -> "Arm":
        kinds = {field.name: field.type for field in fields(cls)}
        pairs = [] if text == "none" else [word.split("=") for word in text.split()]
        return cls(**{name: kinds[name](value) for name, value in pairs})

    @property
    def rotates_weights(self) -> bool:
        return bool(self.weights or self.turns)

    def callbacks(self, total_batches: int) -> list:
        callbacks = []
        if self.rotates_weights:
            span = (
                {"angles": [360 * i / self.turns for i in range(self.turns)]}
                if self.turns
                else {"max_angle": self.weights}
            )
            options = {**span, "method": self.method, "flip": bool(self.flip)}
            callbacks.append(
                Scheduled(self.schedule, total_batches, **options)
                if self.schedule
                else WeightRotationCallback(**options)
            )
        if self.w_ort:
            callbacks.append(FilterOrthogonalizationCallback(w_ort=self.w_ort))
        return callbacks


class Scheduled(WeightRotationCallback):
    """Other ways to draw the angle, which were tried against the default."""

    def __init__(self, schedule: str, total_batches: int, **options) -> None:
        super().__init__(**options)
        self.schedule = schedule
        self.total_batches = total_batches

    def _draw_angle(self, draw: random.Random) -> float:
        angle = super()._draw_angle(draw)
        if self.schedule == "warmup":
            return angle * min(1, 3 * self._batches / self.total_batches)
        if self.schedule == "half":
            return angle if draw.random() < 0.5 else 0.0
        assert self.schedule == "even"
        golden = (5**0.5 - 1) / 2
        return (2 * (self._batches * golden % 1) - 1) * self.settings.max_angle


def _polar(size: int, radians: float) -> np.ndarray:
    """Another matrix that was tried: the orthogonal one nearest to bilinear interpolation, with constants fixed."""
    mean = np.full((size * size, size * size), 1 / size**2)
    centre = np.eye(size * size) - mean
    left, _, right = np.linalg.svd(centre @ matrices.METHODS["bilinear"](size, radians) @ centre + mean)
    return left @ right


matrices.METHODS["polar"] = _polar


def rotate_images(images: Tensor, degrees: Tensor, fill: str = "zeros", resample: str = "bilinear") -> Tensor:
    """Turn each square image counter-clockwise by its own angle."""
    radians = torch.deg2rad(degrees.to(images)).expand(len(images))
    cos, sin, zero = radians.cos(), radians.sin(), torch.zeros_like(radians)
    theta = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode=resample, padding_mode=fill, align_corners=False)
