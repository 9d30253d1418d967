import numpy as np
import pytest
import torch
from helpers import QUARTERS, Classifier, loader, small_net, trainer, turned_copy
from scipy import special, stats
from torch import nn

from lightning_rotreg import MultiOrientationTTA, OrientationEnsemble, uncertainty_of

IMAGES = loader().dataset[:][0]


def views_of(net):
    with torch.no_grad():
        return torch.stack([turned_copy(net, quarters).eval()(IMAGES) for quarters in range(4)])


def assert_measures(found, probabilities):
    """``probabilities`` is (view, ..., class)."""
    mean = probabilities.mean(0)
    entropy = stats.entropy(mean, axis=-1)
    expected = {
        "entropy": entropy,
        "mutual_information": entropy - stats.entropy(probabilities, axis=-1).mean(0),
        "agreement": stats.mode(probabilities.argmax(-1)).count / len(probabilities),
        "spread": np.take_along_axis(probabilities.std(0), mean.argmax(-1)[..., None], -1)[..., 0],
    }
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(found, name), value, atol=1e-5, err_msg=name)
        assert getattr(found, name).shape == value.shape


@pytest.mark.parametrize("reading", ["softmax", "sigmoid", "probabilities"])
@pytest.mark.parametrize("build", [small_net, lambda: nn.Conv2d(2, 3, 3)])
def test_measures_equal_scipys(build, reading):
    net = build()
    logits = views_of(net).numpy()
    model = nn.Sequential(net, nn.Softmax(1)) if reading == "probabilities" else net
    with torch.no_grad():
        found = uncertainty_of(OrientationEnsemble(model, angles=QUARTERS, uncertainty=reading).eval()(IMAGES))
    pairs = special.expit(np.stack([-logits, logits], -1))
    assert_measures(found, pairs if reading == "sigmoid" else np.moveaxis(special.softmax(logits, 2), 2, -1))
    assert found.views is None


def test_regression_has_a_spread_and_views():
    net = small_net().eval()
    found = uncertainty_of(OrientationEnsemble(net, angles=QUARTERS, uncertainty="regression", keep_views=True)(IMAGES))
    torch.testing.assert_close(found.views, views_of(net))
    torch.testing.assert_close(found.spread, views_of(net).std(0, correction=0))
    assert found.entropy is None


def test_reachable_from_the_step_and_from_predict():
    class Asking(Classifier):
        def forward(self, x):
            logits = self.net(x)
            return {"out": logits, "loss": logits.mean(), "name": "a"}

        def predict_step(self, batch):
            return uncertainty_of(self(batch[0])["out"]).entropy

    model, tta = Asking(), MultiOrientationTTA(angles=QUARTERS, uncertainty="softmax")
    for _ in range(2):
        entropy = torch.cat(trainer(tta).predict(model, loader()))
    np.testing.assert_allclose(entropy, stats.entropy(views_of(model.net).softmax(2).mean(0), axis=1), atol=1e-5)
    assert torch.equal(torch.cat([call["out"].entropy for call in tta.uncertainties]), entropy)
    trainer(tta).predict(model, loader(), return_predictions=False)
    assert tta.uncertainties == []


@pytest.mark.parametrize(
    ("outputs", "reading", "message"),
    [(3, None, "has no uncertainty"), (3, "probabilities", "For logits"), (1, "softmax", "single logit")],
)
def test_a_wrong_reading_is_refused(outputs, reading, message):
    with pytest.raises(ValueError, match=message):
        uncertainty_of(OrientationEnsemble(nn.Conv2d(2, outputs, 3), angles=QUARTERS, uncertainty=reading)(IMAGES))


@pytest.mark.parametrize("isotropic", [False, True])
def test_orientations_that_disagree_give_one_warning(isotropic):
    conv = nn.Conv2d(2, 3, 3, bias=False)
    if isotropic:
        conv.weight.data = conv.weight.data.mean((2, 3), keepdim=True).repeat(1, 1, 3, 3)
    model = Classifier(nn.Sequential(conv, nn.Flatten(), nn.Linear(144, 3, bias=False)))
    test = trainer(MultiOrientationTTA(angles=QUARTERS)).test
    if isotropic:
        assert test(model, loader(64), verbose=False)[0]["tta_agreement"] == 1
    else:
        with pytest.warns(UserWarning, match="not trained with rotation") as caught:
            test(model, loader(64), verbose=False)
        assert sum("disagree" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("fast", [False, True])
def test_memory_is_flat_in_the_number_of_orientations(fast):
    def peak(count):
        ensemble = OrientationEnsemble(
            nn.Conv2d(2, 3, 3),
            num_orientations=count,
            max_angle=180,
            method="harmonic",
            uncertainty="softmax",
            fast=fast,
        )
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile,
            torch.no_grad(),
        ):
            ensemble(torch.randn(4, 2, 128, 128))
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return np.cumsum([event.self_cpu_memory_usage for event in events]).max()

    assert peak(64) < 1.3 * peak(8)
