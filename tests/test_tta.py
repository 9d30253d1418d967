"""What TTA returns: reductions, output structures, and which orientations it uses."""

import copy
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from helpers import QUARTERS, Classifier, assert_no_trace, assert_same_weights, loader, small_net, trainer, turned_copy
from torch import nn

from lightning_rotreg import MultiOrientationTTA, WeightRotationCallback, rotate_filters

IMAGES, LABELS = loader().dataset[:]


def predict(model, tta, **options):
    return torch.cat(trainer(tta).predict(model, loader(), **options))


@torch.no_grad()
def views(model, angles, method="harmonic", layers=(0, 3), flips=(False,)):
    outputs = []
    for flip in flips:
        for angle in angles:
            net = copy.deepcopy(model.net).eval()
            for index in layers:
                weight = net[index].weight
                weight.copy_(rotate_filters(weight.flip(-1) if flip else weight, angle, method=method))
            outputs.append(net(IMAGES))
    return torch.stack(outputs)


CIRCLE = [22.5 * i for i in range(16)]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("mean", lambda v: v.mean(0)),
        ("softmax", lambda v: v.softmax(2).mean(0).log()),
        ("sigmoid", lambda v: v.sigmoid().mean(0).logit()),
        ("median", lambda v: torch.from_numpy(np.median(v, 0))),
        ("max", lambda v: v.amax(0)),
        (lambda v: v[3] - v[1], lambda v: v[3] - v[1]),
    ],
)
def test_reductions(reduction, expected, fast):
    model = Classifier()
    tta = MultiOrientationTTA(max_angle=180, method="harmonic", reduction=reduction, fast=fast)
    torch.testing.assert_close(predict(model, tta), expected(views(model, CIRCLE)))
    assert_no_trace(model)


@pytest.mark.parametrize("reduction", ["softmax", "sigmoid"])
def test_confident_logits_stay_finite(reduction):
    model = Classifier()
    model.net[-1].bias.data = torch.tensor([500.0, 0, -500])
    assert predict(model, MultiOrientationTTA(angles=QUARTERS, reduction=reduction)).isfinite().all()


def test_half_precision_is_summed_in_float32():
    model = Classifier().bfloat16()
    model.net[-1].weight.data.zero_()
    tta = MultiOrientationTTA(num_orientations=300, max_angle=180, method="harmonic")
    (output,) = trainer(tta, precision="bf16-true").predict(model, loader(4))
    assert torch.equal(output, model.net[-1].bias.expand(4, -1))


@pytest.mark.parametrize(
    ("options", "angles"),
    [
        ({"max_angle": 30, "num_orientations": 3}, [-30, 0, 30]),
        ({"max_angle": 30, "num_orientations": 4}, [-30, -10, 10, 30]),
        ({"max_angle": 30, "num_orientations": 1}, [0]),
        ({"max_angle": 200, "num_orientations": 3}, [0, 120, 240]),
        ({"angles": [5, 77]}, [5, 77]),
    ],
)
def test_orientations(options, angles):
    model = Classifier()
    tta = MultiOrientationTTA(method="bilinear", **options)
    torch.testing.assert_close(predict(model, tta), views(model, angles, "bilinear").mean(0))


def test_the_step_runs_once_and_logs_the_ensembles_figures():
    class Scoring(Classifier):
        def test_step(self, batch, batch_idx):
            logits = self(batch[0])
            self.steps.append(batch_idx)
            self.accuracy.update(logits, batch[1])
            self.log_dict({"loss": F.cross_entropy(logits, batch[1]), "accuracy": self.accuracy})

    model = Scoring()
    model.steps, model.accuracy = [], torchmetrics.Accuracy("multiclass", num_classes=3)
    before = copy.deepcopy(model)
    (result,) = trainer(MultiOrientationTTA(angles=QUARTERS)).test(model, loader(), verbose=False)
    each = views(model, QUARTERS)
    agreement = F.one_hot(each.argmax(2), 3).float().mean(0).amax(1).mean()
    assert model.steps == [0, 1, 2, 3]
    assert result == pytest.approx(
        {
            "loss": F.cross_entropy(each.mean(0), LABELS).item(),
            "accuracy": (each.mean(0).argmax(1) == LABELS).float().mean().item(),
            "tta_agreement": agreement.item(),
        }
    )
    assert_same_weights(model, before, atol=0, rtol=0)


@pytest.mark.parametrize("validation", [False, True])
def test_validation_on_request_sees_each_epochs_weights(validation):
    model = Classifier()
    fit = trainer(
        WeightRotationCallback(angles=QUARTERS),
        MultiOrientationTTA(validation=validation),
        max_epochs=2,
        num_sanity_val_steps=1,
    )
    fit.fit(model, loader(), loader())
    expected = F.cross_entropy(views(model, QUARTERS if validation else [0]).mean(0), LABELS)
    torch.testing.assert_close(fit.callback_metrics["val_loss"], expected)


Pair = namedtuple("Pair", "logits tag")


@dataclass(frozen=True)
class Result:
    logits: torch.Tensor
    extras: dict


@pytest.mark.parametrize("fast", [False, True])
def test_structures_keep_their_types_and_equal_values_pass_through(fast):
    class Structured(Classifier):
        def forward(self, x):
            logits = self.net(x)
            return Pair(logits, "tag"), [Result(logits.exp(), {"ids": torch.arange(2), "none": None, "scale": 0.5})]

        def on_predict_batch_end(self, outputs, *args):
            self.last = outputs

    model = Structured()
    trainer(MultiOrientationTTA(angles=QUARTERS, fast=fast)).predict(model, loader(16, 16), return_predictions=False)
    pair, (result,) = model.last
    torch.testing.assert_close(pair.logits, views(model, QUARTERS).mean(0))
    torch.testing.assert_close(result.logits, views(model, QUARTERS).exp().mean(0))
    assert (pair.tag, result.extras["ids"].tolist(), result.extras["none"], result.extras["scale"]) == (
        "tag",
        [0, 1],
        None,
        0.5,
    )
    assert result.extras["ids"].dtype == torch.int64


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda y: y.argmax(1), "output is a torch.int64 tensor that differs"),
        (lambda y: {"kept": y[y > 0]}, r"output\['kept'\] has shape"),
        (lambda y: list(y[y > 0]), "at some orientations only"),
        (lambda y: y.sum().item(), "is a float that differs"),
        (lambda y: y.numpy(), "is a ndarray that differs"),
        (lambda y: [{"boxes": y, "scores": y}], "detections"),
    ],
)
def test_outputs_without_a_mean_are_refused(finish, message):
    model = Classifier(nn.Conv2d(2, 3, 3))
    model.forward = lambda x: finish(model.net(x))
    with pytest.raises(ValueError, match=f"{message}.*target="):
        predict(model, MultiOrientationTTA(angles=QUARTERS))
    assert_no_trace(model)


class Loadable(Classifier):
    def __init__(self):
        super().__init__(small_net(norm=False))


TRAINED = {"max_angle": 20, "method": "bilinear", "exclude": "net.3", "flip": True}


@pytest.mark.parametrize("route", ["ckpt_path", "same object", "same trainer", "from_checkpoint"])
def test_tta_follows_training(route):
    model, fit = Loadable(), trainer(WeightRotationCallback(**TRAINED))
    fit.fit(model, loader())
    fit.save_checkpoint("a.ckpt")
    tta = MultiOrientationTTA(num_orientations=3)
    if route == "ckpt_path":  # The checkpoint outranks a callback in the Trainer.
        output = torch.cat(trainer(WeightRotationCallback(), tta).predict(Loadable(), loader(), ckpt_path="a.ckpt"))
    elif route == "same object":
        output = predict(model, tta)
    elif route == "same trainer":
        output = torch.cat(trainer(tta, WeightRotationCallback(**TRAINED)).predict(copy.deepcopy(model), loader()))
    else:
        tta = MultiOrientationTTA.from_checkpoint("a.ckpt", num_orientations=3)
        output = predict(Loadable.load_from_checkpoint("a.ckpt"), tta)
    torch.testing.assert_close(output, views(model, [-20, 0, 20], "bilinear", [0], (False, True)).mean(0))


@pytest.mark.parametrize(
    ("trained", "options", "angles"),
    [
        ({"angles": QUARTERS}, {}, QUARTERS),
        ({"angles": QUARTERS}, {"num_orientations": 2}, [0, 180]),
        ({"angles": [-20, 0, 20]}, {"num_orientations": 1}, [0]),
        ({"angles": QUARTERS}, {"max_angle": 10, "num_orientations": 2}, [-10, 10]),
        ({"max_angle": 30}, {"angles": [70]}, [70]),
    ],
)
def test_own_arguments_outrank_the_record(trained, options, angles):
    model = Classifier()
    trainer(WeightRotationCallback(**trained)).fit(model, loader())
    torch.testing.assert_close(predict(model, MultiOrientationTTA(**options)), views(model, angles).mean(0))


def test_no_record_runs_the_defaults_with_one_warning():
    plain = trainer()
    plain.fit(Classifier(), loader())
    plain.save_checkpoint("plain.ckpt")
    model = Classifier()
    trainer(WeightRotationCallback(max_angle=10)).fit(model, loader())  # Outdated by the checkpoint's weights.
    with pytest.warns(UserWarning, match="assumes max_angle=180.*method='harmonic'.*from_checkpoint") as caught:
        output = predict(model, MultiOrientationTTA(), ckpt_path="plain.ckpt")
    assert sum("no record" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(output, views(model, CIRCLE).mean(0))


FORMAT_1 = {
    "format": 1,
    "max_angle": 180.0,
    "angles": [0.0, 90.0],
    "flip": False,
    "method": "harmonic",
    "include": None,
    "exclude": ["net.0"],
    "plane": [-2, -1],
    "seed": 1,
    "batches": 9,
}


def test_a_format_1_record_opens():
    torch.save({"lightning_rotreg": FORMAT_1}, "a.ckpt")
    model = Classifier().eval()
    expected = (model(IMAGES) + turned_copy(model, 1, skip=["net.0"])(IMAGES)) / 2
    torch.testing.assert_close(predict(model, MultiOrientationTTA.from_checkpoint("a.ckpt")), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"state_dict": {}}, "has no training record"),
        ({"lightning_rotreg": FORMAT_1 | {"format": 2}}, "Upgrade lightning_rotreg"),
        ({"lightning_rotreg": {"format": 1}}, "damaged"),
        ({"lightning_rotreg": FORMAT_1, "hyper_parameters": Pair(1, 2)}, "weights_only=False"),
    ],
)
def test_checkpoints_that_cannot_be_followed(content, message):
    torch.save(content, "a.ckpt")
    with pytest.raises(ValueError, match=message):
        MultiOrientationTTA.from_checkpoint("a.ckpt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_orientations": 0}, "from 1 to 3600"),
        ({"num_orientations": 2.5}, "whole number"),
        ({"num_orientations": 8, "angles": QUARTERS}, "Give one of them"),
        ({"max_angle": 180, "angles": QUARTERS}, "Give one of them"),
        ({"max_angle": float("nan")}, "finite"),
        ({"reduction": "average"}, "'mean', 'softmax'"),
        ({"method": "cubic"}, "'harmonic'"),
        ({"uncertainty": True}, "'softmax'"),
        ({"target": nn.ReLU()}, "dotted name"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        MultiOrientationTTA(**options)


def test_softmax_of_a_single_logit_is_refused():
    with pytest.raises(ValueError, match="Use 'sigmoid'"):
        predict(Classifier(nn.Conv2d(2, 1, 3)), MultiOrientationTTA(angles=QUARTERS, reduction="softmax"))


def test_parameters_can_be_swapped_afterwards():
    # torch moves sharded and quantized models by swapping, which any weak reference prevents.
    model = Classifier()
    trainer(MultiOrientationTTA(angles=QUARTERS)).predict(model, loader())
    assert not any(map(weakref.getweakrefcount, model.parameters()))
