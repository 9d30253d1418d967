"""Every kind of conv is rotated, or named in a warning."""

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchvision
from helpers import assert_no_trace, small_net, turned_copy
from torch import nn
from torch.nn.utils import parametrizations, prune

from lightning_rotreg import OrientationEnsemble, inspect_model, rotate_filters, rotated

IMAGE = torch.randn(2, 4, 9, 12)
VOLUME = torch.randn(2, 4, 5, 6, 7)


class Keywords(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(input=x, weight=self.weight.tanh(), bias=self.bias)


class WithAdapter(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 3)
        self.adapter = nn.Conv2d(4, 4, 3)

    def forward(self, x):
        return self.adapter(x) + super().forward(x)


def shared():
    first, second = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 3)
    second.weight = first.weight
    return nn.Sequential(first, nn.ReLU(), second, first)


PLAIN = {
    "depthwise": lambda: nn.Conv2d(4, 4, 3, groups=4),
    "grouped": lambda: nn.Conv2d(4, 6, 3, groups=2),
    "dilated": lambda: nn.Conv2d(4, 4, 3, dilation=2),
    "even": lambda: nn.Conv2d(4, 4, 4, stride=2),
    "same": lambda: nn.Conv2d(4, 4, 2, padding="same"),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2, output_padding=1),
    **{
        mode: lambda mode=mode: nn.Conv2d(4, 4, 3, padding=1, padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "frozen": lambda: nn.Conv2d(4, 4, 3).requires_grad_(False),
    "keywords": lambda: Keywords(4, 4, 3),
    "conv in a conv": WithAdapter,
    "shared": shared,
}


@pytest.mark.parametrize("kind", PLAIN)
def test_conv_equals_a_copy_with_turned_filters(kind):
    model = PLAIN[kind]()
    with rotated(model, 90):
        torch.testing.assert_close(model(IMAGE), turned_copy(model, 1)(IMAGE))
    with rotated(model, 270, flip=True):
        torch.testing.assert_close(model(IMAGE), turned_copy(model, 3, flip=True)(IMAGE))
    with torch.no_grad():
        expected = sum(turned_copy(model, quarters)(IMAGE) for quarters in range(4)) / 4
        torch.testing.assert_close(OrientationEnsemble(model, angles=[0, 90, 180, 270])(IMAGE), expected)
    assert_no_trace(model)


DERIVED = {
    "lazy": lambda: nn.LazyConv2d(4, 3),
    "pruned": lambda: prune.l1_unstructured(nn.Conv2d(4, 4, 3), "weight", 0.5),
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)).eval(),
    "old weight norm": lambda: nn.utils.weight_norm(nn.Conv2d(4, 4, 3)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 3)).eval(),
}


@pytest.mark.parametrize("kind", DERIVED)
def test_derived_weights_are_turned_and_get_gradients(kind):
    conv = DERIVED[kind]()
    with rotated(conv, 90):
        output = conv(IMAGE)
    torch.testing.assert_close(output, F.conv2d(IMAGE, conv.weight.rot90(1, (2, 3)), conv.bias))
    output.square().sum().backward()
    assert all(parameter.grad.any() for parameter in conv.parameters())
    with torch.no_grad():
        merged = OrientationEnsemble(conv, angles=[0, 90, 180, 270])(IMAGE)
        mean = sum(conv.weight.rot90(quarters, (2, 3)) for quarters in range(4)) / 4
        torch.testing.assert_close(merged, F.conv2d(IMAGE, mean, conv.bias))


@pytest.mark.parametrize("plane", [(-2, -1), (-3, -1), (-2, -3)])
def test_volumes(plane):
    model = nn.Sequential(nn.Conv3d(4, 2, 3), nn.ReLU(), nn.ConvTranspose3d(2, 2, 2, stride=2))
    with rotated(model, 90, plane=plane):
        output = model(VOLUME)
    torch.testing.assert_close(output, turned_copy(model, 1, plane)(VOLUME))
    torch.testing.assert_close(output, model(VOLUME.rot90(-1, plane)).rot90(1, plane))
    with torch.no_grad():
        expected = sum(turned_copy(model, quarters, plane)(VOLUME) for quarters in range(4)) / 4
        torch.testing.assert_close(OrientationEnsemble(model, angles=[0, 90, 180, 270], plane=plane)(VOLUME), expected)


def test_a_transposed_conv_is_renormalized_per_output_channel():
    conv = nn.ConvTranspose2d(4, 6, 3, groups=2)
    weight = rotate_filters(conv.weight, 30, method="bilinear", groups=2, transposed=True)
    with rotated(conv, 30, method="bilinear"):
        torch.testing.assert_close(conv(IMAGE), F.conv_transpose2d(IMAGE, weight, conv.bias, groups=2))


class HandWritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 3, 3))


def test_one_warning_names_every_layer_that_stays_upright():
    model = nn.ModuleDict(
        {
            "fine": nn.Conv2d(4, 4, 3),
            "pointwise": nn.Conv2d(4, 4, 1),
            "flat": nn.Conv2d(4, 4, (1, 7)),
            "stretched": nn.Conv2d(4, 4, 3, dilation=(1, 2)),
            "deformable": torchvision.ops.DeformConv2d(4, 4, 3),
            "scripted": torch.jit._script.script(nn.Conv2d(4, 4, 3)),  # Public up to torch 2.15.
            "quantized": torch.ao.nn.quantized.Conv2d(4, 4, 3),
            "by_hand": HandWritten(),
        }
    )
    upright = list(model)[2:]
    with pytest.warns(UserWarning, match="stay upright") as caught, rotated(model, 10):
        pass
    (warning,) = caught
    assert [name for name in model if f"{name} (" in str(warning.message)] == upright
    with rotated(model, 10, exclude=upright):  # Any warning fails the test.
        pass


class Bypass(nn.Module):
    def __init__(self, derive):
        super().__init__()
        self.first, self.second, self.unused = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 3), nn.Conv2d(4, 5, 3)
        self.derive = derive

    def forward(self, x):
        return F.conv2d(self.first(x), self.derive(self.second.weight))


class Unfolding(nn.Conv2d):
    def forward(self, x):
        return self.weight.flatten(1) @ F.unfold(x, 3)


@pytest.mark.parametrize(
    ("model", "name"),
    [(Bypass(lambda w: w), "second"), (Bypass(torch.tanh), "second"), (nn.Sequential(Unfolding(4, 4, 3)), "0")],
)
def test_weights_used_behind_the_patch_are_named(model, name):
    with pytest.warns(UserWarning, match=f"own forward: {name}\\. "), torch.no_grad():
        OrientationEnsemble(model, angles=[0, 90, 180])(IMAGE)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ({"include": "body"}, ["body.0", "body.3"]),
        ({"include": ["*.0", "stem"]}, ["stem", "body.0"]),
        ({"exclude": "body.[0-2]"}, ["stem", "body.3"]),
        ({"include": "body", "exclude": "*3"}, ["body.0"]),
        ({"exclude": "alias"}, ["body.0", "body.3"]),
    ],
)
def test_patterns(patterns, expected):
    stem = nn.Conv2d(2, 2, 3)
    model = nn.ModuleDict({"stem": stem, "body": torch.compile(small_net()), "alias": stem})
    assert [layer.name for layer in inspect_model(model, **patterns).layers if layer.rotated] == expected


@pytest.mark.parametrize(
    ("model", "patterns", "message"),
    [
        (nn.ModuleDict({"net": nn.ModuleDict({"layer1": small_net()})}), {"include": "layer1"}, "'net.layer1'"),
        (nn.ModuleDict({"teacher": small_net()}), {"exclude": "techer"}, "Nearest names: 'teacher'"),
        (nn.Linear(2, 2), {}, "no conv to rotate"),
        (nn.Conv2d(2, 2, 1), {}, "needs no rotation"),
        (small_net(), {"exclude": [nn.Conv2d]}, "glob patterns on module names"),
    ],
)
def test_bad_selections(model, patterns, message):
    with pytest.raises(ValueError, match=message), rotated(model, 10, **patterns):
        pass
    assert_no_trace(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_meanwhile_is_upright_and_independent(duplicate):
    model = nn.Sequential(nn.Conv2d(4, 4, 3))
    with rotated(model, 30):
        twin = duplicate(model)
        assert b"lightning_rotreg" not in pickle.dumps(model)
    assert_no_trace(twin)
    twin[0].weight.data *= 2
    torch.testing.assert_close(twin(IMAGE), F.conv2d(IMAGE, 2 * model[0].weight, model[0].bias))


def test_an_instance_forward_is_chained_to_and_put_back_after_an_error():
    conv = nn.Conv2d(4, 4, 3)
    expected = 2 * turned_copy(conv, 1)(IMAGE)
    own = conv.forward = lambda image: 2 * nn.Conv2d.forward(conv, image)

    def fail():
        with rotated(conv, 90):
            torch.testing.assert_close(conv(IMAGE), expected)
            assert list(inspect.signature(conv.forward).parameters) == ["image"]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert conv.forward is own


def test_nested_rotations_add_up():
    conv = nn.Conv2d(4, 4, 3)
    with rotated(conv, 30), rotated(conv, 60):
        torch.testing.assert_close(conv(IMAGE), turned_copy(conv, 1)(IMAGE))


@pytest.mark.parametrize("kind", ["grouped", "transposed", "keywords"])
def test_code_compiled_upright_is_not_reused_for_rotated_calls(kind):
    torch.compiler.reset()
    model = nn.Sequential(PLAIN[kind](), nn.ReLU())
    compiled, upright = torch.compile(model, backend="eager"), model(IMAGE)
    torch.testing.assert_close(compiled(IMAGE), upright)
    for quarters in (1, 2):
        expected = turned_copy(model, quarters)(IMAGE)
        with rotated(compiled, 90 * quarters):
            torch.testing.assert_close(compiled(IMAGE), expected)
    torch.testing.assert_close(compiled(IMAGE), upright)
