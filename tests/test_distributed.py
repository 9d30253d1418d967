"""Two real processes on loopback."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Classifier, loader, small_net, trainer
from lightning.pytorch.strategies import FSDPStrategy

from lightning_rotreg import FilterOrthogonalizationCallback, MultiOrientationTTA


def launch(mode, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MASTER_PORT", str(probe.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    script = Path(__file__).with_name("distributed_worker.py")
    subprocess.run([sys.executable, script, mode], check=True, timeout=300)
    return [torch.load(f"rank{rank}.pt") for rank in range(2)]


def test_ddp(monkeypatch):
    first, second = launch("ddp", monkeypatch)
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert not set(first["angles"]) & set(second["angles"])
    model = Classifier(small_net(norm=False))
    (alone,) = trainer(MultiOrientationTTA()).test(model, loader(), ckpt_path="ddp.ckpt", verbose=False)
    assert first["result"] == second["result"] == pytest.approx(alone)


@pytest.mark.parametrize("mode", ["fsdp", "fully_shard"])
def test_rotation_on_sharded_weights(mode, monkeypatch):
    for rank in launch(mode, monkeypatch):
        torch.testing.assert_close(rank["output"], rank["expected_output"])
        torch.testing.assert_close(rank["weight"], rank["expected_weight"])
        torch.testing.assert_close(rank["merged"], rank["expected_merged"])


def test_orthogonalization_refuses_sharding():
    class Stub:
        strategy, callbacks = FSDPStrategy(), ()

    with pytest.raises(ValueError, match="FSDPStrategy shards them"):
        FilterOrthogonalizationCallback().setup(Stub(), Classifier(), "fit")
