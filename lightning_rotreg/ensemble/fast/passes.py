"""Choose how each orientation's pass is made: by replay if that is safe, else by the model with cached weights."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rotreg.ensemble.fast.cache import WeightCache, fetch
from lightning_rotreg.ensemble.fast.recording import Recorder
from lightning_rotreg.ensemble.fast.replay import Program
from lightning_rotreg.ensemble.trees import leaves
from lightning_rotreg.layers import Layer
from lightning_rotreg.patching import RotatedConvs
from lightning_rotreg.rotation import Orientation

log = logging.getLogger("lightning_rotreg")


class FastPasses:
    """Yields the same outputs as the plain passes, in the same order.

    Attributes:
        obstacle: Why this model's passes are not replayed, once that is known.
        replays: How many passes have been.
    """

    def __init__(self, model: nn.Module, convs: RotatedConvs, orientations: Sequence[Orientation]) -> None:
        self.model = model
        self.convs = convs
        self.orientations = orientations
        self.cache = WeightCache()
        self.obstacle: str | None = None
        self.replays = 0
        self._verified: set[int] = set()
        self._index = 0
        self._recorder: Recorder | None = None

    def outputs(self, one_pass: Callable[[int], Any], inputs: Any) -> Iterator[Any]:
        count = len(self.orientations)
        if torch.is_grad_enabled():
            yield from map(one_pass, range(count))
            return
        self.cache.start_call()
        replay = self.obstacle is None and count > 2 and self._may_replay()
        output, program = self.record(one_pass, inputs) if replay else (self._real_pass(one_pass, 0), None)
        yield output
        for index in range(1, count):
            if program is not None and program.signature in self._verified:
                self.replays += 1
                yield program.run(index)
                continue
            output = self._real_pass(one_pass, index, keep=program is None)
            if program is not None and not self._verify(program, index, output):
                program = None
            yield output
        self.cache.drop_unused()

    def record(self, one_pass: Callable[[int], Any], inputs: Any) -> tuple[Any, Program | None]:
        """The first orientation's real output, and a program for the others unless there is an obstacle."""
        self._recorder = recorder = Recorder(self.model, inputs)
        try:
            with recorder:
                output = self._real_pass(one_pass, 0)
        finally:
            self._recorder = None
        recording = recorder.finish(output)
        self._give_up(recorder.obstacle)
        return output, None if recording is None else Program(recording, self.orientations, self.cache, self._turned)

    def _may_replay(self) -> bool:
        weights = (weight for layer in self.convs.layers if not layer.skipped for weight in layer.module.parameters())
        if torch.is_autocast_enabled("cpu") or not all(w.is_cpu and w.dtype == torch.float32 for w in weights):
            return False
        # A hook expects to be called in every pass.
        base = nn.modules.module
        hooked = base._global_forward_hooks or base._global_forward_pre_hooks
        return not hooked and not any(part._forward_hooks or part._forward_pre_hooks for part in self.model.modules())

    def _real_pass(self, one_pass: Callable[[int], Any], index: int, keep: bool = True) -> Any:
        self._index = index
        self.convs.supplier = self._supply if keep else None
        try:
            return one_pass(index)
        finally:
            self.convs.supplier = None

    def _supply(self, layer: Layer, weight: Tensor) -> Tensor:
        recorder = self._recorder
        if recorder is None:
            return self._turned(self._index, layer, weight)
        recorder.paused = True
        try:
            orientation = self.orientations[0]
            upright = orientation.angle == 0 and not orientation.flip
            # A tensor of its own, by which the recorder will know this weight.
            turned = (weight if upright else self._turned(0, layer, weight, copies=1)).detach()
            recorder.note_turned(turned, layer, weight)
            return turned
        finally:
            recorder.paused = False

    def _turned(self, index: int, layer: Layer, weight: Tensor, copies: int | None = None) -> Tensor:
        entry = None
        # A weight that the forward derives could depend on the input, and so on the orientation.
        if type(weight) is nn.Parameter:
            entry = self.cache.entry((layer, id(weight), copies), [weight], copies or len(self.orientations))
        orientation = self.orientations[index]
        turned: Tensor = fetch(
            entry, index, lambda: orientation.apply(weight, layer.plane, layer.groups, layer.transposed)
        )
        return turned

    def _verify(self, program: Program, index: int, output: Any) -> bool:
        """Compare a replay with the real pass, at an orientation that the recording has not seen."""
        try:
            real, replayed = leaves(output), leaves(program.run(index))
        except (RuntimeError, TypeError) as error:  # A private op that this torch has changed, say.
            self._give_up(f"the replay failed: {error}")
            return False
        if real.keys() != replayed.keys() or not all(_agree(real[path], replayed[path]) for path in real):
            self._give_up("the replay did not match the real pass")
            return False
        self._verified.add(program.signature)
        return True

    def _give_up(self, obstacle: str | None) -> None:
        if obstacle is not None:
            self.obstacle = obstacle
            log.debug("TTA runs the model itself at every orientation, because %s.", obstacle)


def _agree(real: Any, replayed: Any) -> bool:
    if not (isinstance(real, Tensor) and isinstance(replayed, Tensor)):
        return type(real) is type(replayed) and bool(real == replayed)
    if real.shape != replayed.shape or not real.is_floating_point() or not real.numel():
        return torch.equal(real, replayed)
    scale = float(real.abs().max())
    # 1e-4, but less for tiny outputs, and no less than float32 can hold of huge ones.
    return float((real - replayed).abs().max()) <= max(1e-4 * min(scale, 1), 1e-5 * scale)
