"""What a fit leaves behind, however it ends: a clean model, no hook, and one message per callback."""

import copy
import logging

import pytest
import torch
from helpers import (
    Classifier,
    assert_no_trace,
    assert_same_weights,
    small_net,
)
from plain_training import fit
from torch import nn


def test_export_after_fit():
    model = Classifier()
    fit(model)
    images = torch.randn(4, 2, 8, 8)
    expected = model.eval()(images)
    torch.testing.assert_close(torch.export.export(model.net, (images,)).module()(images), expected)
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(model.net, (images,), "model.onnx", input_names=["images"], dynamo=True)
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), expected)


@pytest.mark.parametrize("batch", [0, 2])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_crash_leaves_the_model_upright_and_no_hook_behind(error, batch):
    class Crashing(Classifier):
        def on_after_backward(self):
            if self.global_step == batch:
                raise error

    model = Crashing()
    with pytest.raises((error, SystemExit)):
        fit(model)
    assert_no_trace(model)
    before = copy.deepcopy(model)
    torch.optim.SGD(model.parameters(), 0.0).step()
    assert_same_weights(model, before, atol=0, rtol=0)
    from torch.optim.optimizer import _global_optimizer_post_hooks

    assert not _global_optimizer_post_hooks


@pytest.mark.parametrize("batch", [0, 2])
def test_an_epoch_cut_short_by_the_module(batch):
    class Cutting(Classifier):
        def on_train_batch_start(self, _, batch_idx):
            return -1 if batch_idx == batch else None

        def on_train_epoch_end(self):
            assert_no_trace(self)

    assert len(fit(Cutting(), max_epochs=2)) == 2 * (batch + 1)


def test_each_callback_says_once_what_it_took(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    net = nn.Sequential(nn.Conv2d(2, 2, 3, groups=2), nn.Conv2d(2, 2, 1).requires_grad_(False), small_net())
    with caplog.at_level(logging.INFO):
        fit(Classifier(net), max_epochs=2)
    ours = [record.message for record in dict.fromkeys(caplog.records) if "Callback:" in record.message]
    assert len(ours) == 2
    assert "rotating 3 of 4 convs (1: 1x1 kernel needs no rotation)." in ours[0]
    assert "orthogonalizing 3 layers. 1 of them are frozen" in ours[1]
    assert "Skipped, having no two filters on the same channels: net.0." in ours[1]
