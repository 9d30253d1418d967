"""The nets, and how contenders are timed: in turn, in one process, so that drift in the machine hits them alike."""

import ctypes
import gc
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch
import torchvision
from greenlet import getcurrent, greenlet
from torch import nn

from lightning_rotreg.experiments.models import UNet, compact_resnet, lenet


def slim_vgg16() -> nn.Module:
    widths = [width if width == "M" else width // 4 for width in torchvision.models.vgg.cfgs["D"]]
    features = torchvision.models.vgg.make_layers(widths, batch_norm=True)
    return nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


NETS: dict[str, Callable[[], nn.Module]] = {
    "LeNet 1.0": partial(lenet, 3, 10),
    "compact ResNet": partial(compact_resnet, 3, 10),
    "ResNet-18": partial(torchvision.models.resnet18, num_classes=10),
    "ResNet-50": partial(torchvision.models.resnet50, num_classes=10, zero_init_residual=True),
    "slim VGG-16": slim_vgg16,
    "MobileNetV2": partial(torchvision.models.mobilenet_v2, num_classes=10),
    "U-Net": partial(UNet, 3, 3),
}


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    net = NETS[name]()
    # Fresh statistics let activations fade into denormals, which are slow and unlike a trained net's.
    torch.optim.swa_utils.update_bn([torch.rand(8, 3, *2 * [28 if "LeNet" in name else 64])], net)
    return net


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def peak_memory(device: str, into: list[float]) -> Iterator[None]:
    """Appends the most memory in use inside the context, over that at its start, in MiB."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        yield
        into.append((torch.cuda.max_memory_allocated() - start) / 2**20)
        return
    if psutil.LINUX:  # Otherwise a contender would reuse pages that the last one paid for.
        ctypes.CDLL(None).malloc_trim(0)
    process, stop = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample() -> None:
        while not stop.wait(0.05):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        stop.set()
        sampler.join()
    into.append((max(samples) - samples[0]) / 2**20)


def race(contenders: dict[str, Callable[[], object]], repeats: int, device: str) -> dict[str, dict]:
    """Median, fastest and slowest seconds, peak memory, and the median ratio to the first contender within a round."""
    seconds = {name: [] for name in contenders}
    memory = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            with peak_memory(device, memory[name]):
                start = time.perf_counter()
                contenders[name]()
                synchronize()
                seconds[name].append(time.perf_counter() - start)
    return _summary(seconds, memory)


def relay(contenders: dict[str, Callable[[int], object]], turns: int, repeats: int, device: str) -> dict[str, dict]:
    """As `race`, for differences of a few percent: the contenders run side by side, and alternate at each `hand_over`.

    Each takes the number of turns to run for. Memory comes from a short run of each alone.
    """
    seconds = {name: [] for name in contenders}
    memory = {name: [] for name in contenders}
    for name, contender in contenders.items():
        with peak_memory(device, memory[name]):
            contender(2)
    order = random.Random(0)
    for _ in range(repeats):
        gc.collect()
        runners = {name: greenlet(contender) for name, contender in contenders.items()}
        for times in seconds.values():
            times.append(0.0)
        while running := [name for name, runner in runners.items() if not runner.dead]:
            for name in order.sample(running, len(running)):
                start = time.perf_counter()
                runners[name].switch(turns)
                synchronize()
                seconds[name][-1] += time.perf_counter() - start
    return _summary(seconds, memory)


def hand_over() -> None:
    if (parent := getcurrent().parent) is not None:
        parent.switch()


def _summary(seconds: dict[str, list[float]], memory: dict[str, list[float]]) -> dict[str, dict]:
    first = next(iter(seconds.values()))
    return {
        name: {
            "median_s": round(statistics.median(times), 6),
            "min_s": round(min(times), 6),
            "max_s": round(max(times), 6),
            "over_first": round(statistics.median(a / b for a, b in zip(times, first, strict=True)), 4),
            "repeats": len(times),
            "peak_mib": round(max(memory[name])),
        }
        for name, times in seconds.items()
    }


def peak_gflops(device: str) -> float:
    """The best rate seen on a conv that suits the hardware."""
    batch, channels = (256, 512) if device == "cuda" else (16, 256)
    conv = nn.Conv2d(channels, channels, 3).to(device, memory_format=torch.channels_last)
    images = torch.rand(batch, channels, 30, 30, device=device).contiguous(memory_format=torch.channels_last)
    with torch.inference_mode():
        best = race({"conv": lambda: [conv(images).shape for _ in range(5)]}, 6, device)["conv"]["min_s"]
    return 5 * 2 * conv.weight.numel() * batch * 28 * 28 / best / 1e9
