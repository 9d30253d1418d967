"""A fit with both training callbacks, and the plain PyTorch loop that it must equal."""

import copy

import torch
import torch.nn.functional as F
from helpers import (
    Angles,
    Classifier,
    assert_no_trace,
    loader,
    orthogonalize_by_loop,
    trainer,
)

from lightning_rotreg import FilterOrthogonalizationCallback, WeightRotationCallback, rotate_filters

W_ORT = 2.0
CONV_WEIGHTS = ("net.0.weight", "net.3.weight")


def fit(model, *extra, method="harmonic", data=None, val=None, ckpt_path=None, **options):
    """Fit with both callbacks, and return the angles."""
    rotation = WeightRotationCallback(method=method, seed=3)
    angles = Angles(rotation)
    both = trainer(rotation, angles, FilterOrthogonalizationCallback(w_ort=W_ORT), *extra, **options)
    both.fit(model, data or loader(), val, ckpt_path=ckpt_path)
    assert_no_trace(model)
    return angles.seen


def turned_weights(model, angle, method):
    return {name: rotate_filters(model.get_parameter(name), angle, method=method) for name in CONV_WEIGHTS}


def loss_at(model, batch, angle, method="harmonic"):
    turned = turned_weights(model, angle, method)
    return F.cross_entropy(torch.func.functional_call(model, turned, (batch[0],)), batch[1])


def nudge(model, optimizer, names=CONV_WEIGHTS):
    for group in optimizer.param_groups:
        for weight in map(model.get_parameter, names):
            if any(weight is other for other in group["params"]) and weight.grad is not None:
                orthogonalize_by_loop(weight, group["lr"] * W_ORT)


def plain_loop(
    model, angles, *, optimizer=None, scheduler=None, accumulate=1, method="harmonic", skip=(), autocast=None
):
    optimizer = optimizer or Classifier.configure_optimizers(model)
    batches = list(loader(dtype=model.net[0].weight.dtype))
    for index, angle in enumerate(angles):
        if index in skip:
            continue
        turned = turned_weights(model, angle, method)
        images, labels = batches[index % len(batches)]
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = F.cross_entropy(torch.func.functional_call(model, turned, (images,)), labels)
        (loss / accumulate).backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            nudge(model, optimizer)
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
    return model


def reference(model):
    return Classifier(copy.deepcopy(model.net))
