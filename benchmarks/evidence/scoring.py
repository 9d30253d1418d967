"""Score a trained model upright, with weight TTA and with image TTA. Scores are percentages."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, multiclass_calibration_error

from benchmarks.evidence.arms import Arm, rotate_images
from benchmarks.evidence.tasks import Task
from benchmarks.evidence.training import Batches, Learner, quiet_trainer
from lightning_rotreg import MultiOrientationTTA

VIEWS = 16
COUNTS = (1, 2, 4, 8, 16)


def score(scores: Tensor, labels: Tensor, metric: str) -> float:
    classes = scores.shape[1]
    pairs = labels.to(scores.device) * classes + scores.max(1).indices
    confusion = pairs.flatten().bincount(minlength=classes**2).view(classes, classes).double()
    hits = confusion.diag()
    if metric == "Dice":  # Pooled over the images, then the mean of the foreground classes.
        value = (2 * hits / (confusion.sum(0) + confusion.sum(1)))[1:].mean()
    else:
        value = hits.sum() / confusion.sum() if metric == "accuracy" else (hits / confusion.sum(1)).mean()
    return round(100 * value.item(), 3)


def _batch_size(images: Tensor) -> int:
    return max(1, (2_000_000 if images.is_cuda else 200_000) // images[0, 0].numel())


@torch.inference_mode()
def _probabilities(model: Learner, images: Tensor) -> Tensor:
    model.to(images.device).eval()
    return torch.cat([model(batch).softmax(1) for batch in images.split(_batch_size(images))])


def _weight_tta(model: Learner, arm: Arm, images: Tensor, details: bool) -> tuple[Tensor, list]:
    # A model that was not trained with weight rotation has no record to follow.
    assumed = {} if arm.rotates_weights else {"max_angle": 180, "method": "bilinear"}
    count = VIEWS // 2 if arm.flip and arm.rotates_weights else VIEWS
    extras = {"uncertainty": "softmax", "keep_views": True} if details else {}
    tta = MultiOrientationTTA(num_orientations=count, reduction="softmax", **assumed, **extras)
    outputs = quiet_trainer(images.device.type, [tta]).predict(model, Batches((images,), _batch_size(images)))
    return torch.cat(outputs).exp(), tta.uncertainties


def _image_views(arm: Arm) -> list[tuple[float, bool]]:
    flips = (False, True) if arm.flip else (False,)
    count, limit = VIEWS // len(flips), arm.input or arm.weights or 180
    angles = torch.arange(count) * 360 / count if limit == 180 else torch.linspace(-limit, limit, count)
    return [(angle, flip) for flip in flips for angle in angles]


def _image_view(model: Learner, arm: Arm, images: Tensor, angle: Tensor, flip: bool) -> Tensor:
    view = rotate_images(images.flip(-1) if flip else images, angle, arm.fill, arm.resample)
    probabilities = _probabilities(model, view)
    if probabilities.ndim == 4:
        # Turning back fills lost corners with zeros, so they carry no weight in the sum over views.
        probabilities = rotate_images(probabilities, -angle)
        return probabilities.flip(-1) if flip else probabilities
    return probabilities


def evaluate(
    model: Learner, task: Task, arm_text: str, split: str, images: Tensor, labels: Tensor
) -> tuple[dict, dict]:
    """The three main scores, and on test data the curves and the uncertainty measures."""
    arm = Arm.parse(arm_text)
    upright = _probabilities(model, images)
    row, details = {f"{split}_upright": score(upright, labels, task.metric)}, {}
    full = split == "test" and not arm.flip
    for kind, wanted in (("weight", arm.rotates_weights), ("image", not arm.rotates_weights)):
        if not task.tta or not (wanted or (split == "test" and (arm_text == "none" or arm_text in task.curves))):
            continue
        if kind == "image":
            views = torch.stack([_image_view(model, arm, images, *view) for view in _image_views(arm)])
            merged = views.mean(0)
        else:
            merged, found = _weight_tta(model, arm, images, full)
            if full:
                views = torch.cat([batch.views for batch in found], 1).to(images.device).softmax(2)
                details["uncertainty"] = _uncertainty(upright, merged.to(images.device), views, found, labels)
        row[f"{split}_{kind}_tta"] = score(merged, labels, task.metric)
        if full and len(views) == VIEWS:
            details[f"by_{kind}_angle"] = [score(view, labels, task.metric) for view in views]
            details[f"by_{kind}_count"] = [score(views[:: VIEWS // n].mean(0), labels, task.metric) for n in COUNTS]
    if split == "test" and arm_text in task.curves:
        grid = (_weight_tta(model, arm, rotate_images(images, angle), False)[0] for angle, _ in _image_views(arm)[:4])
        details["both_tta"] = score(sum(grid), labels, task.metric)
    return row, details


def _uncertainty(upright: Tensor, merged: Tensor, views: Tensor, found: list, labels: Tensor) -> dict[str, float]:
    """AUROC of each measure for finding the errors of its own prediction, and calibration."""

    def flat(tensor: Tensor, has_classes: bool = False) -> Tensor:
        rows = tensor.movedim(1, -1).flatten(0, -2) if has_classes else tensor.flatten()
        return rows[:: 13 if labels.ndim > 1 else 1].cpu()  # A sample of the pixels is plenty.

    truth, result = flat(labels), {}
    for name, probabilities in (("upright", flat(upright, True)), ("tta", flat(merged, True))):
        errors = (probabilities.argmax(1) != truth).long()
        measures = {f"{name}_softmax": 1 - probabilities.amax(1)}
        if name == "tta":
            for measure in ("spread", "entropy", "mutual_information", "agreement"):
                values = flat(torch.cat([getattr(batch, measure) for batch in found]))
                measures[measure] = 1 - values if measure == "agreement" else values / values.max().clamp_min(1)
        result |= {f"auroc_{key}": binary_auroc(values, errors).item() for key, values in measures.items()}
        result[f"ece_{name}"] = multiclass_calibration_error(
            probabilities.clamp(0, 1), truth, probabilities.shape[1]
        ).item()
        result[f"nll_{name}"] = F.nll_loss(probabilities.clamp_min(1e-12).log(), truth).item()
    result["agreement"] = torch.cat([batch.agreement for batch in found]).mean().item()
    shares = sum(F.one_hot(flat(view, True).argmax(1), views.shape[2]) for view in views) / len(views)
    chance = shares.mean(0).square().sum()
    alike = ((shares.square().sum(1) * len(views) - 1) / (len(views) - 1)).mean()
    result["kappa"] = ((alike - chance) / (1 - chance).clamp_min(1e-9)).item()
    return {key: round(value, 4) for key, value in result.items()}
