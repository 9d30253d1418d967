"""The same answers on a GPU, where there is one."""

import copy

import pytest
import torch
from helpers import QUARTERS, Classifier, assert_no_trace, assert_same_weights, loader, quarter_mean, trainer

from lightning_rotreg import FilterOrthogonalizationCallback, MultiOrientationTTA, WeightRotationCallback

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def _full_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.filterwarnings("ignore:.*blurs filters")
@pytest.mark.parametrize("method", ["harmonic", "bilinear"])
@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-5), ("bf16-mixed", 3e-2), ("16-mixed", 3e-2)])
def test_training_equals_the_cpus(method, precision, tolerance):
    on_cpu = Classifier()
    on_gpu = copy.deepcopy(on_cpu)
    for model, options in ((on_cpu, {}), (on_gpu, {"accelerator": "gpu", "precision": precision})):
        callbacks = WeightRotationCallback(method=method, seed=0), FilterOrthogonalizationCallback(w_ort=0.5)
        trainer(*callbacks, **options).fit(model, loader())
    assert_same_weights(on_gpu, on_cpu, atol=tolerance, rtol=0)


@pytest.mark.parametrize("fast", [False, True])
def test_tta(fast):
    model, tta = Classifier(), MultiOrientationTTA(angles=QUARTERS, uncertainty="softmax", fast=fast)
    expected = quarter_mean(model, lambda twin: twin(loader().dataset[:][0]))
    torch.testing.assert_close(torch.cat(trainer(tta, accelerator="gpu").predict(model, loader())), expected)
    assert tta.uncertainties[0].entropy.is_cpu
    assert "tta_agreement" in trainer(tta, accelerator="gpu").test(model, loader(), verbose=False)[0]
    assert_no_trace(model)
