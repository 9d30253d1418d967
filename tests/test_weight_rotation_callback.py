import copy
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from helpers import Angles, Classifier, assert_same_weights, loader, small_net, trainer, turned_copy
from scipy import stats
from torch import nn

from lightning_rotreg import FilterOrthogonalizationCallback, MultiOrientationTTA, WeightRotationCallback


def angles_of(batches=4, **options):
    rotation = WeightRotationCallback(**options)
    seen = Angles(rotation)
    trainer(rotation, seen).fit(Classifier(), loader(batches, 1))
    return seen.seen


@pytest.mark.parametrize(("max_angle", "limit"), [(30, 30), (180, 180), (270, 180)])
def test_angles_are_uniform(max_angle, limit):
    angles = angles_of(150, max_angle=max_angle)
    assert max(map(abs, angles)) <= limit
    assert stats.kstest(angles, stats.uniform(-limit, 2 * limit).cdf).pvalue > 0.01


def test_angles_follow_the_seed():
    def after_seed_everything(number, **options):
        pl.seed_everything(number)
        return angles_of(**options)

    assert after_seed_everything(1) == after_seed_everything(1) != after_seed_everything(2)
    assert after_seed_everything(1, seed=7) == after_seed_everything(2, seed=7)


def test_an_unseeded_resume_continues_the_angles():
    whole = angles_of(8)
    first = trainer(WeightRotationCallback())
    first.fit(Classifier(), loader())
    first.save_checkpoint("a.ckpt")
    torch.manual_seed(99)
    rotation = WeightRotationCallback()
    seen = Angles(rotation)
    trainer(rotation, seen, max_epochs=2).fit(Classifier(), loader(), ckpt_path="a.ckpt")
    assert seen.seen == whole[4:]


def test_zero_angle_is_plain_training_and_the_users_random_streams_are_untouched():
    results = []
    for callbacks in (
        [],
        [WeightRotationCallback(max_angle=0)],
        [WeightRotationCallback(), FilterOrthogonalizationCallback()],
    ):
        pl.seed_everything(0)
        model = Classifier(nn.Sequential(small_net(), nn.Dropout()))
        trainer(*callbacks).fit(model, loader())
        results.append((model, (torch.rand(1).item(), random.random(), np.random.rand())))
    assert_same_weights(results[0][0], results[1][0], atol=0, rtol=0)
    assert results[0][1] == results[1][1] == results[2][1]


def test_listed_angles_and_flips_reach_the_convs():
    rotation, seen = WeightRotationCallback(angles=[90, 180], flip=True), set()

    class Checking(Classifier):
        def training_step(self, batch, batch_idx):
            twin = turned_copy(self.net, int(rotation.angle) // 90, flip=rotation.flipped)
            torch.testing.assert_close(self(batch[0]), twin(batch[0]))
            seen.add((rotation.angle, rotation.flipped))
            return super().training_step(batch, batch_idx)

    trainer(rotation).fit(Checking(), loader(48, 2))
    assert seen == {(90, False), (90, True), (180, False), (180, True)}


def test_a_teacher_and_a_metrics_convs_stay_upright():
    class Perceptual(torchmetrics.MeanMetric):
        def __init__(self):
            super().__init__()
            self.features = nn.Conv2d(2, 2, 3)

    class Distilling(Classifier):
        def training_step(self, batch, batch_idx):
            for conv in (self.teacher, self.metric.features):
                assert torch.equal(conv(batch[0]), F.conv2d(batch[0], conv.weight, conv.bias))
            return super().training_step(batch, batch_idx)

    model = Distilling()
    model.teacher, model.metric = nn.Conv2d(2, 2, 3), Perceptual()
    fit = trainer(WeightRotationCallback(exclude="teacher"))
    fit.fit(model, loader())
    assert fit.global_step == 4


def test_a_conv_used_behind_the_patch_is_named():
    class Functional(Classifier):
        def forward(self, x):
            return self.net[1:](F.conv2d(x, self.net[0].weight))

    with pytest.warns(UserWarning, match=r"own forward: net\.0\. "):
        trainer(WeightRotationCallback()).fit(Functional(), loader())


def test_the_checkpoint_gains_the_record_and_nothing_else():
    checkpoints = []
    for callbacks in (
        [],
        [WeightRotationCallback(max_angle=40, exclude="net.0", seed=5), FilterOrthogonalizationCallback()],
    ):
        fit = trainer(*callbacks)
        fit.fit(Classifier(), loader())
        fit.save_checkpoint("a.ckpt")
        checkpoints.append(torch.load("a.ckpt", weights_only=True))
    plain, ours = checkpoints
    assert ours.pop("lightning_rotreg") == {
        "format": 1,
        "max_angle": 40.0,
        "angles": None,
        "flip": False,
        "method": "harmonic",
        "include": None,
        "exclude": ["net.0"],
        "plane": [-2, -1],
        "seed": 5,
        "batches": 4,
    }
    assert ours.keys() == plain.keys()
    assert ours["state_dict"].keys() == plain["state_dict"].keys()
    assert ours["callbacks"] == plain["callbacks"]


def test_fit_after_test():
    model = Classifier()
    both = trainer(WeightRotationCallback(), MultiOrientationTTA())
    both.test(model, loader(), verbose=False)
    before = copy.deepcopy(model)
    both.fit(model, loader())
    assert not torch.equal(model.net[0].weight, before.net[0].weight)


def test_bilinear_with_batch_norm_warns_once():
    with pytest.warns(UserWarning, match="MultiOrientationTTA.*update_bn") as caught:
        trainer(WeightRotationCallback(method="bilinear"), max_epochs=2).fit(Classifier(), loader())
    assert sum("blurs" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_angle": -1}, "max_angle must be a finite number of at least 0"),
        ({"max_angle": float("inf")}, "max_angle must be a finite"),
        ({"max_angle": None}, "max_angle must be a finite"),
        ({"method": "nearest"}, "method must be one of"),
        ({"angles": []}, "at least one angle"),
        ({"angles": 90}, "at least one angle"),
        ({"angles": [0], "max_angle": 30}, "Give one of them"),
        ({"flip": "false"}, "True or False"),
        ({"seed": 1.5}, "whole number"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        WeightRotationCallback(**options)


@pytest.mark.parametrize("kind", [WeightRotationCallback, FilterOrthogonalizationCallback, MultiOrientationTTA])
@pytest.mark.parametrize("problem", ["twice", "matches no module", "has no conv"])
def test_bad_set_ups_fail_before_training(kind, problem):
    callbacks = {"twice": [kind(), kind()], "matches no module": [kind(include="nett")], "has no conv": [kind()]}
    model = Classifier(nn.Linear(2, 2) if problem == "has no conv" else None)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=problem):
        trainer(*callbacks[problem]).fit(model, loader())
    assert_same_weights(model, before, atol=0, rtol=0)
