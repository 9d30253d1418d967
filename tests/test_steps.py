"""However the step calls the model, TTA gives the mean of whole predictions, or refuses."""

import copy

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import timm
import torch
import torch.nn.functional as F
import torchmetrics
from helpers import QUARTERS, Classifier, assert_no_trace, loader, quarter_mean, small_net, trainer
from torch import nn

from lightning_rotreg import MultiOrientationTTA

IMAGES = loader(8).dataset[:][0]


class Stepping(Classifier):
    def __init__(self, step, net=None, **modules):
        super().__init__(net)
        self.step = step
        for name, module in modules.items():
            self.add_module(name, module)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.step(self, batch[0])

    def whole(self, x):
        return self.head(self.net(x))


def predict(model, **options):
    try:
        return torch.cat(trainer(MultiOrientationTTA(angles=QUARTERS, **options)).predict(model, loader(8)))
    finally:
        assert_no_trace(model)


def mean_of(model, call=None, **options):
    return quarter_mean(model, call or (lambda twin: twin.net(IMAGES.clone())), **options)


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x: m(x),
        lambda m, x: m.forward(x),
        lambda m, x: m.net(x),
        lambda m, x: m(x=x),
        lambda m, x: m.net.forward(x),
    ],
)
def test_ways_to_call_the_model(step):
    model = Stepping(step)
    torch.testing.assert_close(predict(model), mean_of(model))


def test_a_model_called_twice():
    model = Stepping(lambda m, x: m(x) * m.net(-x))
    torch.testing.assert_close(predict(model), mean_of(model) * mean_of(model, lambda twin: twin(-IMAGES)))


class Batch:
    def __init__(self, images):
        self.images = images


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [(lambda x: x, lambda x: x), (lambda x: {"a": [x]}, lambda b: b["a"][0]), (Batch, lambda b: b.images)],
)
def test_a_forward_that_edits_its_input_does_so_once(pack, unpack, fast):
    class Editing(Stepping):
        def forward(self, batch):
            return self.net(unpack(batch).mul_(2))

    model = Editing(lambda m, x: m(pack(x)) + x.mean((1, 2, 3))[:, None])
    expected = mean_of(model, lambda twin: twin.net(2 * IMAGES)) + 2 * IMAGES.mean((1, 2, 3))[:, None]
    torch.testing.assert_close(predict(model, fast=fast), expected)


def test_several_dataloaders():
    model, other = Classifier(), loader(6, 3, size=(11, 7))
    outputs = trainer(MultiOrientationTTA(angles=QUARTERS)).predict(model, [loader(8), other])
    torch.testing.assert_close(torch.cat(outputs[0]), mean_of(model))
    torch.testing.assert_close(torch.cat(outputs[1]), mean_of(model, lambda twin: twin(other.dataset[:][0])))
    results = trainer(MultiOrientationTTA(angles=QUARTERS)).test(model, [loader(8), other], verbose=False)
    assert "tta_agreement/dataloader_idx_1" in results[1]


def head():
    return nn.Sequential(nn.Linear(3, 5), nn.Softmax(1))


@pytest.mark.parametrize("step", [lambda m, x: m.head(m.net(x)), lambda m, x: m.head(m(x))])
def test_a_split_step_is_refused_with_the_remedy(step):
    with pytest.raises(RuntimeError, match=r"(?s)then called self\.head.*average features.*target="):
        predict(Stepping(step, head=head()))


@pytest.mark.parametrize(
    "head", [lambda f, w: F.linear(F.normalize(f), F.normalize(w)), lambda f, w: f.relu() @ w.T, torch.cdist]
)
def test_a_head_that_is_a_bare_matrix(head):
    class Prototypes(Stepping):
        def whole(self, x):
            return head(self.net(x), self.prototypes)

    model = Prototypes(lambda m, x: m.whole(x))
    model.prototypes = nn.Parameter(torch.randn(5, 3))
    with pytest.raises(RuntimeError, match=r"(?s)then multiplied by self\.prototypes.*target="):
        predict(model)
    torch.testing.assert_close(predict(model, target="whole"), mean_of(model, lambda twin: twin.whole(IMAGES)))


def test_a_temperature_and_a_weight_penalty_are_no_head():
    def penalty(model):
        weight = model.net[-1].weight
        return (weight @ weight.T).sum()

    model = Stepping(lambda m, x: m(x) / m.temperature + penalty(m))
    model.temperature = nn.Parameter(torch.tensor(2.0))
    torch.testing.assert_close(predict(model), mean_of(model) / 2 + penalty(model).detach())


def test_target_names_a_method_or_a_module():
    model = Stepping(lambda m, x: m.whole(x), head=head())
    torch.testing.assert_close(predict(model, target="whole"), mean_of(model, lambda twin: twin.whole(IMAGES)))
    torch.testing.assert_close(predict(model, target="net"), model.head(mean_of(model)).detach())


def test_timm_features_then_head():
    class Split(Stepping):
        def whole(self, x):
            return self.net.forward_head(self.net.forward_features(x))

    model = Split(lambda m, x: m.whole(x), timm.create_model("test_resnet", in_chans=2, num_classes=3))
    with pytest.raises(RuntimeError, match="target="):
        predict(model)
    torch.testing.assert_close(predict(model, target="whole"), mean_of(model))


@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ("hole", ValueError, "Nearest names: 'whole'"),
        ("net.9.x", ValueError, "no module or method"),
        ("predict_step", ValueError, "is a step"),
        ("head", ValueError, "holds no conv"),
        ("whole", RuntimeError, r"ran the conv self\.net\.0.* outside target='whole'"),
    ],
)
def test_bad_targets(target, error, message):
    with pytest.raises(error, match=message):
        predict(Stepping(lambda m, x: m(x), head=head()), target=target)


@pytest.mark.parametrize("step", [lambda m, x: m(x) + m.teacher(x), lambda m, x: m.teacher(x) + m.net(x)])
def test_a_teacher_must_be_excluded_and_then_stays_upright(step):
    model = Stepping(step, teacher=small_net()).eval()
    with pytest.raises(RuntimeError, match="exclude="):
        predict(model)
    torch.testing.assert_close(predict(model, exclude="teacher"), mean_of(model) + model.teacher(IMAGES).detach())


class Similarity(torchmetrics.MeanMetric):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(2, 2, 3)

    def update(self, images):
        super().update(self.features(images).square())


class PerceptualLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(2, 2, 3)

    def forward(self, images):
        return self.features(images).square().mean()


@pytest.mark.parametrize("judge", [Similarity, PerceptualLoss])
def test_metrics_and_losses_see_the_merged_prediction_with_upright_convs(judge):
    model = Stepping(lambda m, x: m.judge(m(x))[None], nn.Sequential(nn.Conv2d(2, 2, 3), nn.ReLU()), judge=judge())
    expected = [model.judge.features(batch).square().mean() for batch in mean_of(model).split(4)]
    torch.testing.assert_close(predict(model), torch.stack(expected).detach())


def test_a_metric_updated_inside_the_repeated_call_is_refused():
    class Counting(Stepping):
        def forward(self, x):
            self.seen.update(len(x))
            return self.net(x)

    with pytest.raises(RuntimeError, match="updates a metric"):
        predict(Counting(lambda m, x: m(x), seen=torchmetrics.SumMetric()))


def test_a_net_out_of_reach_is_reported():
    hidden = small_net()
    with pytest.warns(UserWarning, match="did nothing"):
        predict(Stepping(lambda m, x: hidden(x)))


@pytest.mark.parametrize("whole", [True, False])
def test_compiled_models(whole):
    model = Classifier()
    expected, upright = mean_of(model), model.eval()(IMAGES).detach()
    if whole:
        model = torch.compile(model, backend="eager")
    else:
        model.net = torch.compile(model.net, backend="eager")
    torch.testing.assert_close(torch.cat(trainer().predict(model, loader(8))), upright)
    torch.testing.assert_close(predict(model), expected)
    torch.testing.assert_close(torch.cat(trainer().predict(model, loader(8))), upright)


def test_gradients_reach_the_input_where_the_step_asks_for_them():
    def saliency(model, x):
        with torch.enable_grad():
            return torch.autograd.grad(model(x.requires_grad_()).sum(), x)[0]

    model = Stepping(saliency)
    outputs = trainer(MultiOrientationTTA(angles=QUARTERS), inference_mode=False).predict(model, loader(8))
    torch.testing.assert_close(torch.cat(outputs), mean_of(model, lambda twin: saliency(twin, IMAGES.clone())))


def test_mixed_precision():
    model = Classifier()
    outputs = trainer(MultiOrientationTTA(angles=QUARTERS), precision="bf16-mixed").predict(model, loader(8))
    with torch.autocast("cpu"):
        expected = mean_of(model, lambda twin: twin(IMAGES).float())
    torch.testing.assert_close(torch.cat(outputs), expected.bfloat16())


def test_configure_model_and_pytorch_lightning():
    net = small_net()

    class Legacy(pytorch_lightning.LightningModule):
        def configure_model(self):
            self.net = copy.deepcopy(net)

        def predict_step(self, batch):
            return self.net(batch[0])

    legacy = trainer(MultiOrientationTTA(angles=QUARTERS), kind=pytorch_lightning.Trainer)
    torch.testing.assert_close(torch.cat(legacy.predict(Legacy(), loader(8))), mean_of(Classifier(net)))


def test_monai_unet_under_a_sliding_window(monkeypatch):
    # MONAI 1.6 applies this decorator, which torch 2.16 lacks, on import. Its UNet does not use it.
    monkeypatch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import UNet

    class Segmenter(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.unet = UNet(2, 2, 3, channels=(4, 8, 8), strides=(2, 2), num_res_units=1)

        def predict_step(self, batch):
            return sliding_window_inference(batch[0], (8, 8), 3, self.unet)

    model, data = Segmenter(), loader(2, 2, size=(14, 19))
    (masks,) = trainer(MultiOrientationTTA(angles=QUARTERS)).predict(model, data)
    torch.testing.assert_close(masks, quarter_mean(model, lambda twin: twin.predict_step(data.dataset[:])))


def test_unet_masks_need_no_turning_back():
    from lightning_rotreg.experiments.models import UNet

    model, data = Classifier(UNet(2, 3, width=4, depth=2)).eval(), loader(2, 2, size=(8, 20))
    images = data.dataset[:][0]
    (masks,) = trainer(MultiOrientationTTA(angles=QUARTERS, reduction="softmax")).predict(model, data)
    by_input = [F.softmax(model(images.rot90(q, (2, 3))), 1).rot90(-q, (2, 3)) for q in range(4)]
    torch.testing.assert_close(masks.exp(), torch.stack(by_input).mean(0).detach())
