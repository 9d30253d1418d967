import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import QUARTERS, Classifier, assert_no_trace, loader, quarter_mean, small_net, trainer
from torch import nn

from lightning_rotreg import MultiOrientationTTA, OrientationEnsemble, WeightRotationCallback, uncertainty_of
from lightning_rotreg.experiments.models import UNet

IMAGES = torch.randn(3, 2, 8, 8)


def test_from_checkpoint_equals_the_callback():
    fit = trainer(WeightRotationCallback(max_angle=25, exclude="net.0"))
    fit.fit(Classifier(), loader())
    fit.save_checkpoint("a.ckpt")
    expected = torch.cat(trainer(MultiOrientationTTA()).predict(Classifier(), loader(), ckpt_path="a.ckpt"))
    model = Classifier.load_from_checkpoint("a.ckpt")
    torch.testing.assert_close(
        OrientationEnsemble.from_checkpoint("a.ckpt", model).eval()(loader().dataset[:][0]), expected
    )
    # Under other names, the recorded exclusion would silently take nothing out.
    with pytest.raises(ValueError, match=r"exclude='net\.0' matches no module"):
        OrientationEnsemble.from_checkpoint("a.ckpt", model.net)


def test_no_record_warns():
    with pytest.warns(UserWarning, match="OrientationEnsemble found no record"):
        OrientationEnsemble(small_net())


class WithEntropy(nn.Module):
    def __init__(self, ensemble):
        super().__init__()
        self.ensemble = ensemble

    def forward(self, images):
        output = self.ensemble(images)
        return output, uncertainty_of(output).entropy


@pytest.mark.parametrize(
    ("build", "method", "reduction"),
    [
        (small_net, "harmonic", "mean"),
        (small_net, "bilinear", "softmax"),
        (small_net, "harmonic", "median"),
        (lambda: UNet(2, 3, width=2, depth=1), "harmonic", "sigmoid"),
    ],
)
def test_export_and_onnx(build, method, reduction):
    net = build()
    options = {"num_orientations": 3, "max_angle": 180, "uncertainty": "softmax"}
    model = WithEntropy(OrientationEnsemble(net, method=method, reduction=reduction, **options)).eval()
    program = torch.export.export(
        model, (IMAGES,), dynamic_shapes=[{0: torch.export.Dim("batch", max=1024)}], strict=False
    )
    assert_no_trace(net)
    other = torch.randn(5, 2, 8, 8)
    with torch.no_grad():
        expected = model(other)
    torch.testing.assert_close(program.module()(other), expected)
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.onnx.export(program, (IMAGES,), "ensemble.onnx", input_names=["images"], dynamo=True)
    outputs = onnxruntime.InferenceSession("ensemble.onnx").run(None, {"images": other.numpy()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, outputs)), expected, atol=1e-5, rtol=1e-4)


def test_compile():
    net = small_net().eval()
    compiled = torch.compile(OrientationEnsemble(net, angles=QUARTERS), backend="eager")
    with torch.no_grad():
        for images in (IMAGES, -IMAGES):
            torch.testing.assert_close(compiled(images), quarter_mean(net, lambda twin, x=images: twin(x)))
    assert_no_trace(net)


def test_a_compiled_model_inside():
    net = small_net().eval()
    ensemble = OrientationEnsemble(torch.compile(net, backend="eager"), angles=QUARTERS)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(ensemble(IMAGES), quarter_mean(net, lambda twin: twin(IMAGES)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_runs_its_own_weights(duplicate):
    ensemble = OrientationEnsemble(small_net(), angles=QUARTERS).eval()
    with torch.no_grad():
        ensemble(IMAGES)
        twin = duplicate(ensemble).double()
        twin.model[0].weight *= 2
        torch.testing.assert_close(twin(IMAGES.double()), quarter_mean(twin.model, lambda net: net(IMAGES.double())))


def test_calls_from_many_threads():
    net = small_net().eval()
    ensemble = OrientationEnsemble(net, angles=QUARTERS)
    batches = torch.randn(24, 2, 2, 16, 16)
    with ThreadPoolExecutor(4) as pool:
        outputs = torch.cat(list(pool.map(torch.no_grad()(ensemble), batches)))
    torch.testing.assert_close(outputs, quarter_mean(net, lambda twin: twin(batches.flatten(0, 1))))
    assert_no_trace(net)
