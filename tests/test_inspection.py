import copy

import pytest
import timm
import torch
import torchvision
from helpers import assert_no_trace, assert_same_weights, randomize_norms
from torch import nn

from lightning_rotreg import inspect_model
from lightning_rotreg.experiments.models import UNet


def test_the_table_is_also_data():
    report = inspect_model(torchvision.models.resnet18(), exclude="conv1")
    assert sum(layer.rotated for layer in report.layers) == 16
    assert {layer.reason for layer in report.layers} == {"", "excluded", "1x1 kernel needs no rotation"}
    assert report.quarter_turn_error is None
    assert str(report).splitlines()[1].split() == ["conv1", "Conv2d", "7x7", "no:", "excluded"]


def conv_then(*layers):
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), *layers)


class Viewing(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).view(len(x), -1))


@pytest.mark.parametrize(
    ("build", "shape", "cause"),
    [
        (torchvision.models.resnet18, (65, 65), None),
        (torchvision.models.resnet18, (64, 64), "stride grid of conv1"),
        (lambda: timm.create_model("convnext_atto"), (64, 64), None),
        (lambda: timm.create_model("convnext_atto"), (65, 65), "stride grid of stem.0"),
        (lambda: timm.create_model("test_vit", img_size=32), (32, 32), "position embedding pos_embed"),
        (lambda: UNet(3, 2, 4), (16, 24), None),
        (lambda: conv_then(nn.MaxPool2d(2)), (7, 7), "stride grid of 2"),
        (lambda: conv_then(nn.Flatten(), nn.Linear(256, 2)), (8, 8), "flatten head"),
        (lambda: Viewing(nn.Conv2d(3, 4, 3), nn.Linear(144, 2)), (8, 8), "flatten head"),
        (lambda: conv_then(nn.Conv2d(4, 4, (1, 3), padding=(0, 1))), (8, 8), "2 is not rotated"),
        (lambda: conv_then(nn.Linear(9, 2)), (8, 9), "only this input shape"),
        (lambda: nn.Conv3d(3, 2, 3), (4, 5, 6), None),
    ],
)
def test_the_cause_of_a_difference_is_named(build, shape, cause):
    model = randomize_norms(build()).double()
    before = copy.deepcopy(model)
    report = inspect_model(model, torch.randn(2, 3, *shape, dtype=torch.float64))
    if cause is None:
        assert report.cause is None
        assert report.quarter_turn_error < 1e-12
    else:
        assert cause in report.cause
        assert report.cause in str(report)
    assert all(part.training and not part._forward_hooks for part in model.modules())
    assert_same_weights(model, before, atol=0, rtol=0)
    assert_no_trace(model)


def test_an_unbatched_example_is_refused():
    with pytest.raises(ValueError, match=r"one batch.*got \(3, 8, 8\)"):
        inspect_model(conv_then(), torch.randn(3, 8, 8))
