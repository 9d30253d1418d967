"""Weight TTA against image TTA, each through Trainer.predict from a cold start."""

from collections.abc import Callable, Iterator
from functools import partial

import kornia
import lightning.pytorch as pl
import torch
import ttach
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import v2

from benchmarks.evidence.scoring import COUNTS
from benchmarks.evidence.tasks import TASKS
from benchmarks.evidence.training import quiet_trainer
from benchmarks.speed.harness import build, peak_gflops, race
from lightning_rotreg import MultiOrientationTTA
from lightning_rotreg.ensemble.engine import Ensemble, Options
from lightning_rotreg.ensemble.fast.recording import Node
from lightning_rotreg.ensemble.fast.replay import Program

# Net, side in pixels, batch size, batches.
CASES = [
    ("LeNet 1.0", 28, 1, 300),
    ("LeNet 1.0", 28, 32, 100),
    ("LeNet 1.0", 28, 120, 40),
    ("ResNet-18", 64, 1, 100),
    ("ResNet-18", 64, 32, 16),
    ("ResNet-18", 64, 120, 4),
    ("ResNet-18", 224, 1, 32),
    ("ResNet-50", 224, 1, 16),
    ("ResNet-50", 96, 32, 4),
    ("slim VGG-16", 64, 120, 4),
    ("slim VGG-16", 224, 32, 2),
    ("MobileNetV2", 224, 1, 32),
    ("MobileNetV2", 128, 32, 4),
    ("U-Net", 512, 1, 3),
    ("U-Net", 64, 32, 4),
]


class Predictor(pl.LightningModule):
    def __init__(self, net: nn.Module, step: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.net, self.step = net, step

    def predict_step(self, images: Tensor) -> Tensor:
        return (self.step or self.net)(images)


def image_tta(
    net: Callable[[Tensor], Tensor], rotate: Callable[[Tensor, float], Tensor], images: Tensor, count: int = 16
) -> Tensor:
    total = 0
    for angle in (360 * i / count for i in range(count)):
        output = net(rotate(images, angle))
        total = total + (rotate(output, -angle) if output.ndim == 4 else output)
    return total / count


def by_kornia(images: Tensor, angle: float) -> Tensor:
    return kornia.geometry.transform.rotate(images, torch.full((len(images),), angle, device=images.device))


class Tuned:
    """An upright net with all of our inference tuning, to show how much of the gain is owed to that."""

    def __init__(self, net: nn.Module) -> None:
        self.net = net
        self.program: Program | None = None

    def __call__(self, images: Tensor) -> Tensor:
        if self.program is None:
            ensemble = Ensemble(self.net, Options(16, "mean", None, False, True, {"angles": (0.0,) * 2}), None, "")
            with ensemble.convs.at(ensemble.orientations[0]):
                _, self.program = ensemble.fast.record(lambda index: self.net(images), images)
        first: Node = (self.program.head or self.program.tail)[0]
        first.args = (images,)
        self.program._stacks = {}
        return self.program.run(1)


def predict(net: nn.Module, batches: list[Tensor], device: str, step=None, **tta) -> None:
    callbacks = [MultiOrientationTTA(max_angle=180, method="harmonic", **tta)] if step is None else []
    quiet_trainer(device, callbacks).predict(Predictor(net, step), iter(batches), return_predictions=False)


def contenders(name: str, net: nn.Module, batches: list[Tensor], device: str) -> dict[str, Callable[[], None]]:
    run = partial(predict, net, batches, device)
    wrapper = ttach.SegmentationTTAWrapper if name == "U-Net" else ttach.ClassificationTTAWrapper
    found = {
        "ours": run,
        "torchvision": partial(run, partial(image_tta, net, v2.functional.rotate)),
        "kornia": partial(run, partial(image_tta, net, by_kornia)),
        "ours, 4 views": partial(run, num_orientations=4),
        "ttach, 4 views": partial(run, wrapper(net, ttach.Compose([ttach.Rotate90([0, 90, 180, 270])])).forward),
    }
    if device == "cpu":
        found["torchvision, tuned"] = lambda: run(partial(image_tta, Tuned(net), v2.functional.rotate))
    return found


def measure(device: str, repeats: int) -> Iterator[dict]:
    peak = peak_gflops(device)
    for name, side, size, count in CASES:
        count = 12 if device == "cuda" else count  # There a batch takes about as long whatever its size.
        net, images = build(name).eval(), torch.rand(size, 3, side, side)
        with FlopCounterMode(display=False) as flops:
            net(images[:1])
        # One batch first, so that no contender pays for loading kernels.
        warm_up = contenders(name, net, [images], device)
        for contender in ("ours, 4 views", "ttach, 4 views"):
            warm_up[contender]()
        for contender, timing in race(contenders(name, net, [images] * count, device), repeats, device).items():
            work = flops.get_total_flops() * size * count * (4 if "4 views" in contender else 16) / 1e9
            case = {"net": name, "pixels": side, "batch": size, "batches": count, "contender": contender}
            yield (
                case
                | timing
                | {"share_of_peak": round(work / timing["median_s"] / peak, 3), "peak_gflops": round(peak)}
            )


def measure_scaling(device: str, repeats: int) -> Iterator[dict]:
    """Ten times the batches, and ten times the orientations, on a net whose memory is mostly activations."""
    net, images = build("slim VGG-16").eval(), torch.rand(16, 3, 64, 64)
    runs = {
        f"{count} batches, {views} orientations": partial(
            predict, net, [images] * count, device, num_orientations=views
        )
        for count, views in ((4, 16), (40, 16), (4, 160))
    }
    for contender, timing in race(runs, repeats, device).items():
        yield {"net": "slim VGG-16", "pixels": 64, "batch": 16, "contender": contender} | timing


def measure_counts(device: str, repeats: int) -> Iterator[dict]:
    """The time axis of the accuracy-against-time plot in docs/results.md."""
    net = TASKS["rotated_mnist"].net(1, 10).eval()
    run = partial(predict, net, [torch.rand(120, 1, 28, 28)] * 10, device)
    runs = {}
    for count in COUNTS:
        runs[f"weight TTA, {count}"] = partial(run, num_orientations=count)
        runs[f"image TTA, {count}"] = partial(run, partial(image_tta, net, v2.functional.rotate, count=count))
    for contender, timing in race(runs, repeats, device).items():
        yield {"contender": contender} | timing
