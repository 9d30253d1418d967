import copy

import pytest
import torch
from helpers import Classifier, loader, orthogonalize_by_loop, trainer
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from lightning_rotreg import FilterOrthogonalizationCallback


class Idle(Classifier):
    """Its gradients are zero, so that only orthogonalization moves the weights."""

    def training_step(self, batch, batch_idx):
        return 0 * sum(parameter.sum() for parameter in self.parameters())


def one_step(net, **options):
    fit = trainer(FilterOrthogonalizationCallback(w_ort=5, **options), max_steps=1)
    fit.fit(Idle(net), loader())
    return fit


def stepped(weight):
    return orthogonalize_by_loop(weight.detach().clone(), 0.5)


def test_layers_of_many_shapes_at_once():
    net = nn.ModuleList(
        [nn.Conv2d(2, 3, 3), nn.Conv2d(3, 70, 1), nn.Conv3d(2, 9, 2), nn.Conv2d(3, 5, (1, 7)), nn.Conv1d(2, 4, 3)]
    )
    expected = [stepped(conv.weight) for conv in net]
    one_step(net)
    torch.testing.assert_close([conv.weight for conv in net], expected)


def test_transposed_filters_lie_on_the_second_dimension():
    conv = nn.ConvTranspose2d(3, 5, 2)
    expected = stepped(conv.weight.transpose(0, 1)).transpose(0, 1)
    one_step(conv)
    torch.testing.assert_close(conv.weight, expected)


def test_tied_weights_count_once_and_frozen_ones_not_at_all():
    net = nn.ModuleList(nn.Conv2d(3, 4, 3) for _ in range(3))
    net[1].weight = net[0].weight
    expected = [stepped(net[0].weight), net[2].requires_grad_(False).weight.clone()]
    one_step(net)
    torch.testing.assert_close([net[1].weight, net[2].weight], expected)


@pytest.mark.parametrize("linear", [False, True])
def test_linear_layers_on_request(linear):
    net = nn.ModuleList([nn.Conv2d(2, 3, 3), nn.Linear(5, 4)])
    expected = stepped(net[1].weight) if linear else net[1].weight.clone()
    one_step(net, linear=linear)
    torch.testing.assert_close(net[1].weight, expected)


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.parametrize("normalize", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_norm_moves_the_weight_that_is_used(normalize, dim):
    conv = normalize(nn.Conv2d(2, 4, 3), dim=dim)
    for parameter in conv.parameters():
        parameter.data *= torch.rand_like(parameter) + 0.5
    image = torch.randn(1, 2, 3, 3)
    conv(image)
    expected = stepped(conv.weight)
    one_step(conv)
    conv(image)
    torch.testing.assert_close(conv.weight, expected)


@pytest.mark.parametrize("normalize", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_moves_the_weight_up_to_its_scale(normalize):
    conv, image = normalize(nn.Conv2d(2, 4, 3)), torch.randn(1, 2, 3, 3)
    conv(image)
    expected = stepped(conv.weight)
    one_step(conv)
    conv(image)
    weight = conv.weight
    torch.testing.assert_close(weight / weight.norm(), expected / expected.norm())


def test_pruned_taps_stay_zero():
    conv = prune.random_unstructured(nn.Conv2d(2, 4, 3), "weight", 0.5)
    expected = stepped(conv.weight) * conv.weight_mask
    one_step(conv)
    torch.testing.assert_close(conv.weight_orig * conv.weight_mask, expected)


def test_lazy_convs():
    model = Classifier(nn.Sequential(nn.LazyConv2d(3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    fit = trainer(FilterOrthogonalizationCallback(log_projections=True))
    fit.fit(model, loader())
    assert fit.callback_metrics["longest_projection/net.0"] > 0


def test_a_weight_out_of_reach_is_named():
    net = nn.ModuleList(
        [nn.Conv2d(2, 3, 3), parametrize.register_parametrization(nn.Conv2d(2, 3, 3), "weight", nn.Tanh())]
    )
    with pytest.warns(UserWarning, match=r"Cannot edit the filters of net\.1:"):
        one_step(net)


def test_logs_the_longest_projection():
    conv = nn.Conv2d(2, 4, 3)
    filters = copy.deepcopy(conv.weight).detach().flatten(1)
    longest = max(abs(a @ b) / b.norm() for i, a in enumerate(filters) for j, b in enumerate(filters) if i != j)
    torch.testing.assert_close(one_step(conv, log_projections=True).callback_metrics["longest_projection/net"], longest)


@pytest.mark.parametrize("w_ort", [-0.1, float("nan"), "0.1"])
def test_bad_strength(w_ort):
    with pytest.raises(ValueError, match="w_ort must be a finite number of at least 0"):
        FilterOrthogonalizationCallback(w_ort=w_ort)
