"""Speed never changes an answer: awkward models, with the fast path on, against rot90 copies."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import QUARTERS, Classifier, assert_no_trace, loader, quarter_mean, randomize_norms, small_net, trainer
from timm.layers import BatchNormAct2d
from torch import nn

from lightning_rotreg import MultiOrientationTTA, OrientationEnsemble
from lightning_rotreg.ensemble.fast import cache, fusion, planning


class Awkward(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b, self.point = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm, self.norm_act, self.group = nn.BatchNorm2d(4), BatchNormAct2d(4), nn.GroupNorm(2, 4)
        self.bare_norm = nn.BatchNorm2d(4, affine=False)
        self.batch_stats = nn.BatchNorm2d(4, track_running_stats=False)
        self.register_buffer("per_sample", torch.randn(6, 4, 1, 1))

    def forward(self, x):
        return self.function(self, x)


def reuse(m, x):
    y = m.a(x)
    return m.b(m.norm(y).relu()) + y


def returned_twice(m, x):
    y = m.a(x)
    return torch.stack([y, m.norm(y)])


def residual(m, x):
    y = m.a(x).relu_()
    z = m.norm(m.b(y))
    z += y
    return F.relu(z, inplace=True) * y


def two_convs_summed(m, x):
    y = m.a(x)
    return F.silu(m.b(y) + m.point(y))


def edit_through_view(m, x):
    y = m.a(x)
    y[:, :2].mul_(3)
    return m.b(y)


def edit_after_read(m, x):
    y = m.a(x)
    z = m.b(y)
    return z + y.mul_(2)


def edit_a_view_alone(m, x):
    y = m.a(x)
    before = y.flatten(1)
    late = m.b(y)
    return before.add_(1).view_as(late) + late


def fill_a_buffer(m, x):
    total = torch.zeros_like(x)
    total += m.a(x)
    return m.b(total).relu()


def edit_input_late(m, x):
    y = m.a(x)
    return m.b(y.relu() + x.add_(1))


def branch_on_features(m, x):
    y = m.a(x)
    return m.b(y).relu() if y[0, 0, 0, 0] > y[0, 0, 0, -1] else y


def swap_data(m, x):
    y = m.a(x)
    y.data = y.data.relu()
    return y


scripted = torch.jit.CompilationUnit("def scripted(x): return x * x.sigmoid()\n").scripted


REPLAYED = {
    "conv output read twice": reuse,
    "conv output returned": returned_twice,
    "residual": residual,
    "two convs summed": two_convs_summed,
    "edit after read": edit_after_read,
    "edit of a view alone": edit_a_view_alone,
    "input added": lambda m, x: (m.a(x) + x).relu(),
    "self sum": lambda m, x: (lambda y: y + y)(m.a(x)).relu(),
    "scaled sum": lambda m, x: (lambda y: torch.add(m.b(y), y, alpha=2))(m.a(x)).relu(),
    "norm with activation inside": lambda m, x: m.b(m.norm_act(m.a(x))),
    "norm after activation": lambda m, x: m.b(m.bare_norm(m.a(x).relu())),
    "norm without affine": lambda m, x: m.bare_norm(m.a(x)).relu(),
    "group norm": lambda m, x: m.b(m.group(m.a(x))),
    "view": lambda m, x: m.a(x).relu().view(len(x), -1).softmax(1),
    "samples coupled": lambda m, x: (lambda y: m.b(y - y.mean(0, keepdim=True)).relu())(m.a(x).relu()),
    "samples rolled": lambda m, x: m.b(m.a(x).roll(1, 0) * x).relu(),
    "samples joined": lambda m, x: m.b(torch.cat([m.a(x), x])).relu(),
    "channels joined": lambda m, x: torch.cat([x, m.a(x).relu()], dim=1).tanh(),
    "per-sample constant": lambda m, x: m.b(m.per_sample * m.a(x)).relu(),
    "branch on input": lambda m, x: m.a(x).relu() if x[0, 0, 0, 0] > 0 else m.b(x).tanh(),
    "number from input": lambda m, x: m.a(x).relu() * x.max().item(),
    "chunks": lambda m, x: torch.mul(*m.a(x).chunk(2, 1)),
    "gate": lambda m, x: (lambda y: y * m.point(y.mean((2, 3), keepdim=True)).sigmoid())(m.a(x)),
    **{
        str(act): lambda m, x, act=act: act(5 * m.norm(m.a(x)))
        for act in (
            nn.ReLU6(),
            nn.GELU(),
            nn.GELU("tanh"),
            nn.LeakyReLU(0.2),
            nn.Hardswish(),
            nn.Hardtanh(-2, 3),
            nn.Tanh(),
            nn.Mish(),
        )
    },
}
NOT_REPLAYED = {
    "edit through a view": edit_through_view,
    "buffer filled": fill_a_buffer,
    "input edited late": edit_input_late,
    "branch on features": branch_on_features,
    "data swapped": swap_data,
    "batch statistics": lambda m, x: m.batch_stats(m.a(x)).relu(),
    "mask": lambda m, x: (lambda y: y[y > 0].sum() / 100)(m.a(x)),
    "numpy": lambda m, x: torch.from_numpy(m.a(x).numpy() ** 2),
    "torchscript": lambda m, x: m.b(scripted(m.a(x)) + 1),
    "strides": lambda m, x: m.a(x).as_strided((4, 4), (3, 1)).relu(),
}


@pytest.fixture(params=["stacked", "stacked in chunks", "whole", "chunked", "no oneDNN"])
def _variant(request, monkeypatch):
    if request.param == "stacked in chunks":
        monkeypatch.setattr(planning, "STACKED_CHUNK", 1600)
    elif request.param in ("whole", "chunked"):
        monkeypatch.setattr(planning, "HANDED_ON", 0)
        monkeypatch.setattr(planning, "CHUNK", 600 if request.param == "chunked" else 10**9)
    elif request.param == "no oneDNN":
        monkeypatch.setattr(fusion, "available", lambda: False)


@pytest.mark.usefixtures("_variant")
@pytest.mark.parametrize("name", [*REPLAYED, *NOT_REPLAYED])
def test_awkward_models(name, monkeypatch):
    # The comparison with a real pass is a safety net. The rewrites must be right without it.
    monkeypatch.setattr("lightning_rotreg.ensemble.fast.passes._agree", lambda *pair: True)
    model = randomize_norms(Awkward((REPLAYED | NOT_REPLAYED)[name])).eval()
    ensemble = OrientationEnsemble(model, angles=QUARTERS)
    first = torch.randn(6, 4, 7, 9)
    for images in (first, -first, torch.randn(6, 4, 8, 5)):
        with torch.inference_mode():
            merged = ensemble(images.clone())
        torch.testing.assert_close(
            merged, quarter_mean(model, lambda twin, x=images: twin(x.clone())), atol=1e-5, rtol=1e-5
        )
    assert (ensemble._ensemble.fast.obstacle is None) == (name in REPLAYED)
    assert_no_trace(model)


IMAGES = torch.randn(4, 2, 8, 8)


def test_tiny_feature_maps_with_many_channels():
    from torchvision.models.resnet import BasicBlock

    stem = nn.Sequential(nn.Conv2d(2, 128, 3, padding=1), nn.Conv2d(128, 128, 3, stride=2, padding=(1, 2), dilation=1))
    model = randomize_norms(nn.Sequential(stem, BasicBlock(128, 128), nn.Conv2d(128, 4, 1), nn.Flatten())).eval()
    ensemble = OrientationEnsemble(model, angles=QUARTERS)
    for images in (torch.randn(9, 2, 6, 4), torch.randn(1, 2, 11, 12)):
        with torch.no_grad():
            torch.testing.assert_close(ensemble(images), quarter_mean(model, lambda twin, x=images: twin(x)))
    assert ensemble._ensemble.fast.obstacle is None


def test_a_replay_that_is_wrong_or_fails_is_dropped(monkeypatch):
    model = small_net().eval()
    original = fusion.FusedConv.__call__
    for broken in (lambda *args: original(*args) + 0.01, lambda *args: torch.ones(2) @ torch.ones(3)):
        monkeypatch.setattr(fusion.FusedConv, "__call__", broken)
        with torch.no_grad():
            merged = OrientationEnsemble(model, angles=QUARTERS)(IMAGES)
        torch.testing.assert_close(merged, quarter_mean(model, lambda twin: twin(IMAGES)))


def test_an_empty_batch():
    with torch.no_grad():
        assert OrientationEnsemble(small_net().eval(), angles=QUARTERS)(IMAGES[:0]).shape == (0, 3)


def test_hooks_run_in_every_pass():
    model, calls = small_net().eval(), []
    ensemble = OrientationEnsemble(model, angles=QUARTERS)
    with torch.no_grad():
        ensemble(IMAGES)
        model[0].register_forward_hook(lambda module, args, output: calls.append(1) or output * 2)
        merged = ensemble(IMAGES)
    assert len(calls) == 4
    torch.testing.assert_close(merged, quarter_mean(model, lambda twin: twin(IMAGES)))


@pytest.mark.parametrize("noise", [lambda y: F.dropout(y, 0.5, True), lambda y: y + torch.randn(y.shape)])
def test_random_models_draw_anew_in_every_pass(noise):
    model, outputs = Awkward(lambda m, x: noise(m.a(x))).eval(), []
    for fast in (False, True):
        torch.manual_seed(1)
        with torch.no_grad():
            outputs.append(OrientationEnsemble(model, angles=QUARTERS, fast=fast)(torch.ones(1, 4, 5, 5)))
    torch.testing.assert_close(*outputs)


EDITS = {
    "data": lambda net: net[0].weight.data.mul_(2),
    "numpy": lambda net: net[3].weight.detach().numpy().__imul__(-1),
    "bias": lambda net: net[3].bias.data.add_(1),
    "statistics": lambda net: net[1].running_mean.add_(1),
    "eps": lambda net: setattr(net[1], "eps", 0.5),
    "new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(torch.randn(4, 2, 3, 3))),
    "state dict": lambda net: net.load_state_dict(small_net().state_dict()),
    "padding": lambda net: setattr(net[3], "padding", (1, 1)),
    "activation": lambda net: net.__setitem__(2, nn.Tanh()),
    "new conv": lambda net: net.__setitem__(0, nn.Conv2d(2, 4, 3)),
}


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_changes_between_calls_are_seen(edit, hooked):
    model = small_net().eval()
    if hooked:  # No replay: only the rotated weights are cached.
        model.register_forward_hook(lambda *args: None)
    ensemble = OrientationEnsemble(model, angles=QUARTERS)
    with torch.no_grad():
        ensemble(IMAGES)
        EDITS[edit](model)
        torch.testing.assert_close(ensemble(IMAGES), quarter_mean(model, lambda twin: twin(IMAGES)))


def test_beyond_the_cap_weights_are_recomputed(monkeypatch):
    monkeypatch.setattr(cache, "CAP_BYTES", 3000)
    model = small_net().eval()
    ensemble = OrientationEnsemble(model, angles=QUARTERS)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(ensemble(IMAGES), quarter_mean(model, lambda twin: twin(IMAGES)))
    assert len(ensemble._ensemble.fast.cache._entries) == 1


def test_the_cache_is_released_and_the_model_is_as_it_was():
    class Watching(Classifier):
        def on_predict_batch_end(self, *args):
            caches.append(weakref.ref(tta._interceptor.ensemble.fast.cache))

    caches, model, tta = [], Watching(), MultiOrientationTTA(angles=QUARTERS)
    before = copy.deepcopy(model.state_dict())
    gc.disable()
    try:
        trainer(tta).predict(model, loader())
        assert caches[0]() is None or not caches[0]()._entries
    finally:
        gc.enable()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0, check_stride=True)
