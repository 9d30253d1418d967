"""Small models, and independent answers that use none of the package's code."""

import copy

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, TensorDataset

QUARTERS = [0, 90, 180, 270]
CONVS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def small_net(norm=True):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4) if norm else nn.Identity(),
        nn.ReLU(),
        nn.Conv2d(4, 6, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 3),
    )


def loader(count=16, batch_size=4, dtype=torch.float32, size=(8, 10)):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(count, 2, *size, generator=generator).to(dtype)
    return DataLoader(TensorDataset(images, torch.randint(3, (count,), generator=generator)), batch_size=batch_size)


class Classifier(pl.LightningModule):
    def __init__(self, net=None):
        super().__init__()
        self.net = small_net() if net is None else net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def trainer(*callbacks, kind=pl.Trainer, **options):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "devices": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return kind(callbacks=list(callbacks), **(defaults | options))


class Angles(pl.Callback):
    """Notes the rotation callback's angle in each batch. List it after that callback."""

    def __init__(self, rotation):
        self.rotation, self.seen = rotation, []

    def on_train_batch_start(self, *args):
        self.seen.append(self.rotation.angle)


def turned_copy(model, quarters, plane=(-2, -1), flip=False, skip=()):
    """A copy whose square filters went through rot90."""
    twin, done = copy.deepcopy(model), set()
    for name, conv in twin.named_modules():
        if isinstance(conv, CONVS) and not name.startswith(tuple(skip)) and id(conv.weight) not in done:
            if parametrize.is_parametrized(conv):
                raise AssertionError("turn the original tensors instead")
            done.add(id(conv.weight))
            if conv.kernel_size[plane[0]] == conv.kernel_size[plane[1]]:
                weight = conv.weight.data.flip(plane[1]) if flip else conv.weight.data
                conv.weight.data = weight.rot90(quarters, plane).contiguous()
    return twin


@torch.no_grad()
def quarter_mean(model, call, **options):
    """The mean of ``call(copy)`` over the four quarter-turned copies."""
    return torch.stack([call(turned_copy(model, quarters, **options).eval()) for quarters in range(4)]).mean(0)


def orthogonalize_by_loop(weight, step):
    """One step on an ungrouped conv's weight, straight from the formula."""
    filters = [row.flatten().double() for row in weight.detach()]
    pairs = [(a, b) for a in range(len(filters)) for b in range(len(filters)) if a != b and filters[b].norm() > 0]
    if pairs:
        a, b = max(pairs, key=lambda p: abs(filters[p[0]] @ filters[p[1]]) / filters[p[1]].norm())
        share = (filters[a] @ filters[b]) / (filters[b] @ filters[b])
        weight.data[a] -= min(step, 1) * share.item() * weight.data[b]
    return weight


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerance)


def assert_no_trace(model):
    for name, module in model.named_modules():
        traces = [key for key, value in vars(module).items() if type(value).__module__.startswith("lightning_rotreg")]
        assert not traces, f"{name} holds {traces}"
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


def randomize_norms(model):
    """Fresh BatchNorm is nearly the identity, and zero-initialized scales switch whole branches off."""
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d) and part.track_running_stats:
            part.running_mean.normal_(0, 0.1)
            part.running_var.uniform_(0.7, 1.3)
    for name, parameter in model.named_parameters():
        if parameter.ndim <= 1 and not name.endswith("bias"):
            parameter.data.uniform_(0.5, 1.1)
    return model
