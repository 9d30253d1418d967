"""Small reference nets, among them those of the orthogonalization paper."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from lightning_rotreg.selection import near_names


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def small_net(channels: int, classes: int, width: int = 16) -> nn.Sequential:
    """Six convs with BatchNorm and global pooling. Its weights turn as its input does where 4 divides the size."""
    return nn.Sequential(
        _block(channels, width),
        _block(width, width),
        nn.MaxPool2d(2, ceil_mode=True),
        _block(width, 2 * width),
        _block(2 * width, 2 * width),
        nn.MaxPool2d(2, ceil_mode=True),
        _block(2 * width, 4 * width),
        _block(4 * width, 4 * width),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, classes),
    )


def lenet(channels: int, classes: int, width: int = 1, size: int = 28) -> nn.Sequential:
    """Gayer and Sheshkus's LeNet for images of side ``size``. Widths 1, 2 and 3 are their 1.0, 2.0 and "3.5"."""
    layers: list[nn.Module] = []
    for filters, kernel, stride, padding in [(8, 3, 1, 0), (16, 5, 2, 2), (16, 3, 1, 1), (32, 5, 2, 2)] + 2 * [
        (32, 3, 1, 1)
    ]:
        conv = nn.Conv2d(channels, filters * width, kernel, stride, padding)
        # torch's default scale fades over six layers without BatchNorm.
        nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        layers += [conv, nn.ReLU()]
        channels, size = filters * width, (size + 2 * padding - kernel) // stride + 1
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * size * size, classes))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.extra = outputs // inputs, outputs - inputs
        self.body = nn.Sequential(*_block(inputs, outputs, self.stride), *_block(outputs, outputs)[:2])

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.extra)) if self.extra else x
        return F.relu(self.body(x) + shortcut)


def compact_resnet(channels: int, classes: int) -> nn.Sequential:
    """Gayer and Sheshkus's ResNet of 25 convs: 7 with 4 filters, 12 with 8 and 6 with 16."""
    widths = [4] * 4 + [8] * 6 + [16] * 3
    blocks = [_Residual(inputs, outputs) for inputs, outputs in pairwise(widths)]
    return nn.Sequential(_block(channels, 4), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, classes))


class UNet(nn.Module):
    """A U-Net with transposed convs, for images whose sides ``2**depth`` divides."""

    def __init__(self, channels: int, classes: int, width: int = 16, depth: int = 3) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(nn.Sequential(_block(a, b), _block(b, b)) for a, b in pairwise([channels, *widths]))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, stride=2) for w in widths[-2::-1])
        self.merge = nn.ModuleList(nn.Sequential(_block(2 * w, w), _block(w, w)) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for down in self.down:
            x = down(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([up(x), skip], 1))
        logits: Tensor = self.head(x)
        return logits


_BUILT_IN: dict[str, Callable[[int, int, int], nn.Module]] = {
    "small": lambda channels, classes, size: small_net(channels, classes),
    "lenet1": lambda channels, classes, size: lenet(channels, classes, 1, size),
    "lenet2": lambda channels, classes, size: lenet(channels, classes, 2, size),
    "lenet3.5": lambda channels, classes, size: lenet(channels, classes, 3, size),
    "compact_resnet": lambda channels, classes, size: compact_resnet(channels, classes),
}


class _AsColour(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.expand(-1, 3, -1, -1)


def build_net(name: str, image_shape: Sequence[int], classes: int) -> nn.Module:
    """A built-in net or a torchvision classifier, with random weights."""
    channels, height, width = image_shape
    if name.startswith("lenet") and height != width:
        raise ValueError(f"net={name!r} needs square images, got {height}x{width}. Set --data.image_size.")
    if name in _BUILT_IN:
        return _BUILT_IN[name](channels, classes, height)
    known = torchvision.models.list_models(torchvision.models)
    if name not in known:
        raise ValueError(
            f"net={name!r} is neither built in ({', '.join(_BUILT_IN)}) nor a torchvision classifier. "
            f"Nearest names: {near_names(name, [*_BUILT_IN, *known])}."
        )
    if channels not in (1, 3):
        raise ValueError(f"net={name!r} takes grey or RGB images, got {channels} channels. Use net='small'.")
    single_output = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
    net: nn.Module = torchvision.models.get_model(name, num_classes=classes, **single_output)
    return nn.Sequential(_AsColour(), net) if channels == 1 else net
