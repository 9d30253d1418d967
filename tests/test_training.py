"""Both training callbacks, under each Trainer set-up, against a plain PyTorch loop."""

import copy

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import timm.optim
import torch
import torch.nn.functional as F
from helpers import (
    Classifier,
    assert_no_trace,
    assert_same_weights,
    loader,
    small_net,
    trainer,
)
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import MixedPrecision
from plain_training import W_ORT, fit, loss_at, nudge, plain_loop, reference
from torch.utils.checkpoint import checkpoint

from lightning_rotreg import FilterOrthogonalizationCallback, WeightRotationCallback


class Scheduled(Classifier):
    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters(), "lr": 0.3}, {"params": self.net[1:].parameters()}]
        optimizer = torch.optim.SGD(groups, 0.1, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7), "interval": "step"}]


@pytest.mark.parametrize("method", ["harmonic", "bilinear"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_scheduler_and_accumulation(method, accumulate):
    model = Scheduled(small_net(norm=method == "harmonic"))
    twin = copy.deepcopy(model)
    angles = fit(model, method=method, max_epochs=2, accumulate_grad_batches=accumulate)
    (optimizer,), (config,) = twin.configure_optimizers()
    plain_loop(twin, angles, optimizer=optimizer, scheduler=config["scheduler"], accumulate=accumulate, method=method)
    assert len(set(angles)) == 8
    assert_same_weights(model, twin)


@pytest.mark.parametrize("wrapped", [True, False])
def test_manual_optimization_with_two_optimizers(wrapped):
    class Manual(Classifier):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers(use_pl_optimizer=wrapped):
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in (self.net[:2], self.net[2:])]

    model = Manual()
    twin = reference(model)
    assert_same_weights(model, plain_loop(twin, fit(model)))


def test_lbfgs_gets_one_step_per_update():
    class Lbfgs(Classifier):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)

    model = Lbfgs().double()
    twin = copy.deepcopy(model)
    optimizer = twin.configure_optimizers()
    for batch, angle in zip(loader(dtype=torch.float64), fit(model, precision="64-true"), strict=True):

        def closure(batch=batch, angle=angle):
            optimizer.zero_grad()
            loss = loss_at(twin, batch, angle)
            loss.backward()
            return loss

        optimizer.step(closure)
        nudge(twin, optimizer)
    assert_same_weights(model, twin)


def test_a_wrapper_optimizer_without_hooks():
    class Ahead(Classifier):
        def configure_optimizers(self):
            return timm.optim.Lookahead(super().configure_optimizers(), k=100)

    model = Ahead()
    twin = reference(model)
    assert_same_weights(model, plain_loop(twin, fit(model)))


def test_an_optimizer_whose_updates_cannot_be_seen_is_refused():
    class Hidden(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.param_groups, self.state, self.defaults = [{"params": list(parameters), "lr": 0.1}], {}, {}

        def step(self, closure):
            closure()

        def zero_grad(self):
            pass

    model = Classifier()
    model.configure_optimizers = lambda: Hidden(model.parameters())
    with pytest.raises(RuntimeError, match="cannot see the updates of Hidden"):
        fit(model)


def test_a_step_that_returns_none():
    class Skipping(Classifier):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    model = Skipping()
    twin = reference(model)
    assert_same_weights(model, plain_loop(twin, fit(model), skip={1}))


@pytest.mark.parametrize("fused", [False, True])
def test_fp16_mixed_does_nothing_for_a_skipped_update(fused):
    class Overflowing(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (float("inf") if batch_idx == 1 else 1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9, fused=fused)

    class HalfOnCpu(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", torch.float16)

    model = Overflowing(small_net(norm=False))
    twin = reference(model)
    angles = fit(model, plugins=[HalfOnCpu("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))])
    assert_same_weights(model, plain_loop(twin, angles, skip={1}, autocast=torch.float16), atol=1e-3, rtol=0)


def test_bf16_mixed():
    model = Classifier()
    twin = reference(model)
    assert_same_weights(model, plain_loop(twin, fit(model, precision="bf16-mixed"), autocast=torch.bfloat16))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-true", torch.bfloat16), ("16-true", torch.float16)])
def test_true_half_precision(precision, dtype):
    model = Classifier()
    twin = reference(model).to(dtype)
    angles = fit(model, precision=precision, limit_train_batches=2)
    assert_same_weights(model, plain_loop(twin, angles), atol=2 * torch.finfo(dtype).eps, rtol=0)


def test_channels_last():
    model = Classifier()
    twin = reference(model)
    assert_same_weights(model, plain_loop(twin, fit(model.to(memory_format=torch.channels_last))))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    class Checkpointed(Classifier):
        def forward(self, x):
            return checkpoint(self.net, x.requires_grad_(), use_reentrant=reentrant)

    model = Checkpointed(small_net(norm=False))
    twin = reference(model)
    assert_same_weights(model, plain_loop(twin, fit(model)))


@pytest.mark.parametrize("method", ["harmonic", "bilinear"])
@pytest.mark.parametrize("whole", [True, False])
def test_compile_does_not_recompile_per_angle(whole, method):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    class CompiledNet(Classifier):
        def setup(self, stage):
            self.net.compile(backend=backend, fullgraph=True)

    torch.compiler.reset()
    model = (Classifier if whole else CompiledNet)(small_net(norm=False))
    twin, upright, counts = reference(model), [], []

    class Upright(pl.Callback):
        def on_validation_epoch_end(self, trainer, module):
            counts.append(len(graphs))
            images, labels = loader().dataset[:4]
            twin_now = Classifier(small_net(norm=False))
            twin_now.load_state_dict(model.state_dict())
            upright.append((trainer.callback_metrics["val_loss"], F.cross_entropy(twin_now(images), labels)))

    runnable = torch.compile(model, backend=backend, fullgraph=False) if whole else model
    angles = fit(runnable, Upright(), method=method, val=loader(), max_epochs=3, limit_val_batches=1)
    assert counts[1] == counts[2] <= 4  # Training and validation, with a graph break at self.log.
    assert graphs
    assert_same_weights(model, plain_loop(twin, angles, method=method))
    for logged, expected in upright:
        torch.testing.assert_close(logged, expected)


def test_validation_in_mid_epoch_is_upright():
    class Checking(Classifier):
        checks = 0

        def validation_step(self, batch, batch_idx):
            assert_no_trace(self)
            self.checks += 1

    model = Checking()
    twin = reference(model)
    angles = fit(model, val=loader(4), val_check_interval=1, num_sanity_val_steps=1)
    assert model.checks == 5
    assert_same_weights(model, plain_loop(twin, angles))


def test_configure_model():
    class Deferred(Classifier):
        def __init__(self):
            pl.LightningModule.__init__(self)

        def configure_model(self):
            self.net = copy.deepcopy(twin.net)

    twin, model = Classifier(), Deferred()
    angles = fit(model)
    assert_same_weights(model, plain_loop(twin, angles))


def test_pytorch_lightning_imports():
    methods = ("forward", "training_step", "configure_optimizers")
    model = type("Legacy", (pytorch_lightning.LightningModule,), {name: vars(Classifier)[name] for name in methods})()
    model.net = small_net()
    twin = reference(model)
    rotation = WeightRotationCallback(seed=3)
    legacy = trainer(rotation, FilterOrthogonalizationCallback(w_ort=W_ORT), kind=pytorch_lightning.Trainer)
    legacy.fit(model, loader())
    assert_same_weights(model, plain_loop(twin, fit(Classifier())))
    assert pytorch_lightning.Trainer(callbacks=rotation, logger=False).callbacks[0] is rotation


def test_resume_gives_the_weights_of_an_unbroken_run():
    whole = Classifier()
    broken = copy.deepcopy(whole)
    angles = fit(whole, max_epochs=3)
    saver = stock.ModelCheckpoint(".")
    first = fit(broken, saver, enable_checkpointing=True)
    resumed = Classifier()
    assert first + fit(resumed, max_epochs=3, ckpt_path=saver.best_model_path) == angles
    assert_same_weights(resumed, whole, atol=0, rtol=0)


def test_swa_averages_upright_weights():
    model = Classifier(small_net(norm=False))
    starts = []

    class Starts(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            starts.append(module.net[0].weight.detach().clone())

    fit(model, Starts(), stock.StochasticWeightAveraging(0.1, swa_epoch_start=1, device=None), max_epochs=3)
    torch.testing.assert_close(model.net[0].weight, torch.stack(starts).mean(0))


def test_ema_sees_the_orthogonalized_upright_weights():
    model = Classifier(small_net(norm=False))
    start = reference(model)
    angles = fit(model, stock.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5)))
    steps = [plain_loop(copy.deepcopy(start), angles[:count]).net[0].weight for count in (1, 2, 3, 4)]
    torch.testing.assert_close(model.net[0].weight, steps[0] / 8 + steps[1] / 8 + steps[2] / 4 + steps[3] / 2)


def test_finetuning_rotates_frozen_layers_and_orthogonalizes_them_once_thawed():
    class Thaw(stock.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer, lr=0.02)

    model = Classifier()
    model.configure_optimizers = lambda: torch.optim.SGD(model.net[1:].parameters(), 0.1)
    twin = reference(model)
    angles = fit(model, Thaw(), max_epochs=2)
    optimizer = torch.optim.SGD(twin.net[1:].parameters(), 0.1)
    twin.net[0].requires_grad_(False)
    plain_loop(twin, angles[:4], optimizer=optimizer)
    optimizer.add_param_group({"params": list(twin.net[0].requires_grad_().parameters()), "lr": 0.02})
    assert_same_weights(model, plain_loop(twin, angles[4:], optimizer=optimizer))


def test_pruning_in_mid_fit():
    model = Classifier()
    model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), 0.1)
    twin = reference(model)
    pruning = stock.ModelPruning(
        "l1_unstructured",
        [(model.net[0], "weight")],
        amount=lambda epoch: 0.5 * (epoch == 0),
        use_lottery_ticket_hypothesis=False,
    )
    angles = fit(model, pruning, max_epochs=2)
    optimizer, weight = torch.optim.SGD(twin.parameters(), 0.1), twin.net[0].weight
    plain_loop(twin, angles[:4], optimizer=optimizer)
    mask = weight.abs() > weight.abs().median()
    weight.data *= mask
    weight.register_hook(lambda grad: grad * mask)
    for batch, angle in zip(loader(), angles[4:], strict=True):
        optimizer.zero_grad()
        loss_at(twin, batch, angle).backward()
        optimizer.step()
        nudge(twin, optimizer)
        weight.data *= mask
    assert_same_weights(model, twin)
