"""Real architectures, in training and under TTA, against copies whose filters went through rot90."""

import warnings

import pytest
import timm
import torch
import torchvision
from helpers import CONVS, QUARTERS, Classifier, randomize_norms, trainer, turned_copy
from torch.utils.data import DataLoader, TensorDataset

from lightning_rotreg import MultiOrientationTTA, WeightRotationCallback
from lightning_rotreg.ensemble.fast import passes

TORCHVISION = """alexnet densenet121 efficientnet_b0 googlenet mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_y_400mf
resnet18 shufflenet_v2_x0_5 squeezenet1_1 lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large""".split()
TIMM = """test_nfnet dm_nfnet_f0 resnetv2_50x1_bit tf_efficientnet_lite0 convnext_atto inception_v3 test_vit
test_byobnet tf_mixnet_s ghostnet_050 dla46_c resnest14d seresnext26d_32x4d resnetblur18 repghostnet_050
mobilevit_xxs ese_vovnet19b_slim_dw hrnet_w18_small poolformer_s12""".split()


def build(name):
    if name == "dm_nfnet_f0":  # The real blocks, at a size that a test can afford.
        from timm.models import nfnet

        return nfnet.NormFreeNet(nfnet._dm_nfnet_cfg(depths=(1, 1, 1, 1), channels=(256, 256, 256, 256)), num_classes=5)
    if name in TIMM:
        options = {"test_vit": {"img_size": 64}}.get(name, {})
        return timm.create_model(name, num_classes=5, **options)
    options = (
        {"weights_backbone": None} if "_mobilenet" in name else {"init_weights": False} if name == "googlenet" else {}
    )
    return torchvision.models.get_model(name, num_classes=5, **options)


def first_conv(net):
    return next(part for part in net.modules() if isinstance(part, CONVS))


def scores(output):
    return output["out"] if isinstance(output, dict) else output


def calibrated(net, images):
    """Gives BatchNorm statistics under which the signal, and so the rotation, reaches the output."""
    randomize_norms(net)
    torch.optim.swa_utils.update_bn([torch.randn(4, *images.shape[1:])], net)
    return net.eval()


def assert_near(actual, expected, upright):
    gap = (expected - upright).abs().max()
    assert gap > 1e-6 * expected.abs().max(), "rotation makes no difference to this model"
    assert (actual - expected).abs().max() < min(1e-4 * max(expected.abs().max(), 1), gap / 10)


@pytest.mark.parametrize("name", TORCHVISION + TIMM)
def test_family(name, monkeypatch):
    replay_errors, agree = [], passes._agree

    def spy(real, replayed):
        replay_errors.append((real - replayed).abs().max() / real.abs().max())
        return agree(real, replayed)

    monkeypatch.setattr(passes, "_agree", spy)
    size = {"inception_v3": (75, 80), "test_vit": (64, 64)}.get(name, (64, 96))
    images = torch.randn(2, 3, *size)
    net = calibrated(build(name), images)
    twins = [turned_copy(net, quarters) for quarters in range(4)]
    with torch.no_grad():
        outputs = [scores(twin(images)) for twin in twins]

    class Wrapped(Classifier):
        def training_step(self, batch, batch_idx):
            self.output = scores(self(batch[0]))
            return self.output.square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

        def on_predict_batch_end(self, *args):
            self.fast = tta._interceptor.ensemble.fast

    model, tta = Wrapped(net), MultiOrientationTTA(angles=QUARTERS)
    with warnings.catch_warnings():
        if name == "inception_v3":
            warnings.filterwarnings("ignore", ".*1x7 kernel is not square")
        trainer(WeightRotationCallback(angles=[90])).fit(model, DataLoader(TensorDataset(images), 2))
        gradient = first_conv(net).weight.grad
        (merged,) = trainer(tta).predict(model, DataLoader(TensorDataset(images), 2))
    assert_near(model.output, outputs[1], outputs[0])
    assert_near(scores(merged), torch.stack(outputs).mean(0), outputs[0])
    # Some of these nets, being deep and random, amplify rounding so much that the fast path rightly steps aside.
    assert model.fast.replays == 2 or model.fast.obstacle == "the replay did not match the real pass"
    assert max(replay_errors) < 0.01

    scores(twins[1](images)).square().mean().backward()
    expected = first_conv(twins[1]).weight.grad.rot90(-1, (2, 3))
    assert (gradient - expected).norm() < 0.02 * expected.norm()
