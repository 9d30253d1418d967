import numpy as np
import pytest
import torch
from helpers import loader, quarter_mean, turned_copy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_rotreg import plots


@pytest.fixture
def case():
    net = nn.Sequential(nn.Conv2d(2, 3, 8, bias=False), nn.Flatten())
    images = loader(64, size=(8, 8)).dataset[:][0]
    labels = net(images).argmax(1)
    return net, images, labels, DataLoader(TensorDataset(images, labels[:, None]), 24)


def percent(scores, labels):
    return 100 * (scores.argmax(1) == labels).double().mean().item()


def test_accuracy_by_angle(case):
    net, images, labels, data = case
    figure = plots.plot_accuracy_by_angle({"_a $x^$": net}, data, angles=[0, 90])
    figure.savefig("a.png")
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx([100, percent(net(images.rot90(1, (2, 3))), labels)])
    line = plots.plot_accuracy_by_angle(net, data, angles=[90], rotate="weights").axes[0].lines[0]
    assert line.get_ydata() == pytest.approx([percent(turned_copy(net, 1)(images), labels)])
    assert net.training


def test_accuracy_by_orientations(case):
    net, images, labels, data = case
    figure = plots.plot_accuracy_by_orientations(net, data, counts=[1, 4], max_angle=180, method="harmonic")
    expected = percent(quarter_mean(net, lambda twin: twin(images)), labels)
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx([100, expected])


def test_a_loader_that_runs_dry_is_refused(case):
    with pytest.raises(ValueError, match="not a generator"):
        plots.plot_accuracy_by_angle(case[0], iter(case[3]))


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_filters(channels):
    figure = plots.plot_filters(torch.randn(4, channels, 5, 5), angles=[0, 90], count=3)
    assert len(figure.axes) == 6
    upright, turned = (axes.images[0].get_array() for axes in figure.axes[:2])
    np.testing.assert_allclose(np.rot90(upright), turned)


def test_filter_similarity():
    figure = plots.plot_filter_similarity(torch.tensor([[1.0, 0], [-3, 4]]), torch.eye(2))
    assert [axes.get_title() for axes in figure.axes[:2]] == ["Before: largest 0.60", "After: largest 0.00"]


def test_uncertainty_map():
    measure = torch.rand(6, 9)
    figure = plots.plot_uncertainty(torch.randn(3, 6, 9), measure, label="$x^$")
    figure.savefig("a.png")
    np.testing.assert_array_equal(figure.axes[1].images[1].get_array(), measure)
    with pytest.raises(ValueError, match="Index the batch"):
        plots.plot_uncertainty(torch.randn(2, 3, 6, 9), measure)
