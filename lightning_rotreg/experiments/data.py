"""The command line's DataModule."""

from typing import override

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.v2.functional import to_dtype

from lightning_rotreg import checks
from lightning_rotreg.experiments.sources import Split, read_source

Loader = DataLoader[tuple[Tensor, ...]]


class ImageData(pl.LightningDataModule):
    """Labelled images, held in memory.

    Args:
        source: A MedMNIST-style .npz, a folder of class folders (or of train, val and test folders that hold them),
            or the name of a torchvision data set, such as MNIST.
        batch_size: Images per batch.
        image_size: Resize the images to a square with this side.
        root: Where torchvision keeps its data sets.
        download: Let torchvision download the data set.
    """

    def __init__(
        self, source: str, batch_size: int = 32, image_size: int | None = None, root: str = ".", download: bool = False
    ) -> None:
        super().__init__()
        self.batch_size = checks.whole("batch_size", batch_size, minimum=1)
        size = None if image_size is None else checks.whole("image_size", image_size, minimum=1, maximum=8192)
        # Read now, because the model is built from the shapes, and a bad file should stop the run before it starts.
        self.splits = read_source(source, root, download, size)
        classes = 1 + max(int(split.labels.max()) for split in self.splits.values())
        if classes < 2:
            raise ValueError(f"{source} has only one class, and a classifier needs two or more.")
        for missing in ("test", "val"):
            if missing not in self.splits:
                self.splits["train"], self.splits[missing] = _hold_out(self.splits["train"], source)
        self.class_counts: list[int] = self.splits["train"].labels.bincount(minlength=classes).tolist()
        self.image_shape: list[int] = list(self.splits["train"].images.shape[1:])

    @override
    def train_dataloader(self) -> Loader:
        return self._loader("train")

    @override
    def val_dataloader(self) -> Loader:
        return self._loader("val")

    @override
    def test_dataloader(self) -> Loader:
        return self._loader("test")

    @override
    def predict_dataloader(self) -> Loader:
        return self._loader("test")

    @override
    def on_after_batch_transfer(self, batch: tuple[Tensor, Tensor], dataloader_idx: int) -> tuple[Tensor, Tensor]:
        images, labels = batch
        assert self.trainer is not None
        return to_dtype(images, torch.float32, scale=True).to(self.trainer.lightning_module.dtype), labels

    def _loader(self, name: str) -> Loader:
        split, training = self.splits[name], name == "train"
        # BatchNorm cannot train on a last batch of one.
        drop_last = training and len(split.labels) % self.batch_size == 1
        data = TensorDataset(split.images, split.labels)
        return DataLoader(data, batch_size=self.batch_size, shuffle=training, drop_last=drop_last)


def _hold_out(split: Split, source: str) -> tuple[Split, Split]:
    """Set a tenth of each class aside. The seed is fixed, so that fit, validate and test agree on which."""
    order = torch.randperm(len(split.labels), generator=torch.Generator().manual_seed(0))
    held = torch.zeros(len(order), dtype=torch.bool)
    for label in split.labels.unique():
        rows = order[split.labels[order] == label]
        held[rows[: max(round(len(rows) / 10), len(rows) > 1)]] = True
    if not held.any():
        raise ValueError(f"{source} has too few images to set some aside. Add images, or give it val and test splits.")
    return split.take((~held).nonzero()[:, 0]), split.take(held.nonzero()[:, 0])
