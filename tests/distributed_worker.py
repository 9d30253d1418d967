"""Run by test_distributed.py. Each rank saves what it saw."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import QUARTERS, Angles, Classifier, loader, quarter_mean, small_net, trainer, turned_copy
from lightning.pytorch.strategies import DDPStrategy, Strategy

from lightning_rotreg import FilterOrthogonalizationCallback, MultiOrientationTTA, WeightRotationCallback


class Synced(Classifier):
    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch[0]), batch[1]), sync_dist=True)


def ddp():
    model, rotation = Synced(small_net(norm=False)), WeightRotationCallback()
    angles = Angles(rotation)
    callbacks = rotation, angles, FilterOrthogonalizationCallback(w_ort=2), MultiOrientationTTA()
    both = trainer(*callbacks, strategy="ddp", devices=2, max_epochs=2)
    both.fit(model, loader())
    both.save_checkpoint("ddp.ckpt")
    (result,) = both.test(model, loader(), verbose=False)
    return {"weights": model.state_dict(), "angles": angles.seen, "result": result}


class OwnWrapping(DDPStrategy):
    """Lightning's FSDPStrategy insists on a GPU, so this starts the processes and the module shards itself."""

    def setup(self, trainer):
        Strategy.setup(self, trainer)

    def _setup_model(self, model):
        return model


def sharded(mode):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    class Sharded(Classifier):
        def configure_model(self):
            if hasattr(self, "ready"):
                return
            self.ready = True
            if mode == "fsdp":
                options = {"device_id": torch.device("cpu"), "use_orig_params": True}
                self.net[0] = FullyShardedDataParallel(self.net[0], **options)
                self.net = FullyShardedDataParallel(self.net, **options)
            else:
                mesh = dist.init_device_mesh("cpu", (2,))
                fully_shard(self.net[0], mesh=mesh)
                fully_shard(self.net, mesh=mesh)

        def training_step(self, batch, batch_idx):
            self.output = self(batch[0])
            return F.cross_entropy(self.output, batch[1])

    net = small_net(norm=False)
    model, (images, labels) = Sharded(copy.deepcopy(net)), loader(4).dataset[:]
    callbacks = WeightRotationCallback(angles=[90], include="net.[03]"), MultiOrientationTTA(angles=QUARTERS)
    both = trainer(*callbacks, strategy=OwnWrapping(), devices=2, inference_mode=False, use_distributed_sampler=False)
    both.fit(model, loader(4))
    (merged,) = both.predict(model, loader(4))
    if mode == "fsdp":
        with FullyShardedDataParallel.summon_full_params(model.net):
            weight = model.net[0].weight.detach().clone()
    else:
        weight = model.net[0].weight.full_tensor().detach()

    twin = turned_copy(net, 1)
    expected = twin(images)
    F.cross_entropy(expected, labels).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    return {
        "output": model.output.detach(),
        "expected_output": expected.detach(),
        "weight": weight,
        "expected_weight": twin[0].weight.detach().rot90(-1, (2, 3)),
        "merged": merged,
        "expected_merged": quarter_mean(twin, lambda turned: turned(images)),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    seen = ddp() if sys.argv[1] == "ddp" else sharded(sys.argv[1])
    torch.save(seen, f"rank{dist.get_rank()}.pt")
    dist.barrier()
