"""scikit-learn's handwritten digits, enlarged so that they can be rotated."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset
from torchvision.transforms.v2.functional import InterpolationMode, rotate

_TRAINING = 1200


def digit_sets() -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """24x24 digits: the training set, the test set, and the test set with each image at a random angle."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    # The margin keeps every stroke inside the frame at any angle.
    images = F.pad(F.interpolate(images, size=18, mode="bicubic").clamp(0, 1), (3, 3, 3, 3))
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(len(images), generator=generator)
    images, labels = images[order], torch.tensor(digits.target, dtype=torch.int64)[order]
    test = images[_TRAINING:]
    angles = (360 * torch.rand(len(test), generator=generator)).tolist()
    turned = torch.stack([rotate(x, angle, InterpolationMode.BILINEAR) for x, angle in zip(test, angles, strict=True)])
    return (
        TensorDataset(images[:_TRAINING], labels[:_TRAINING]),
        TensorDataset(test, labels[_TRAINING:]),
        TensorDataset(turned, labels[_TRAINING:]),
    )
