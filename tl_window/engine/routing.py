"""Choose between the two routes, and check the fast one against the model before trusting it."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.engine.adapter import Lens
from tl_window.engine.cpu.kernels import fastest_kernel
from tl_window.engine.cpu.scratch import Scratch
from tl_window.engine.own_hooks import PaddedBatch
from tl_window.engine.packed.bare_bridge import BridgeTwin
from tl_window.engine.packed.bare_hooked import HookedTwin
from tl_window.engine.packed.batch import PackedBatch
from tl_window.engine.precision import widened
from tl_window.engine.readout import Batch
from tl_window.engine.rows import Row, Site, Write

TOLERANCE = 2e-3


class Router:
    """Opens batches on the fast route when that gives the model's own answers."""

    def __init__(self, lens: Lens, text: tuple[int, ...], fast: bool, cache: bool) -> None:
        self._lens, self._text, self._fast, self.cache = lens, text, fast, cache
        self._twin: BridgeTwin | HookedTwin | None = None
        self._refusal: str | None = None
        self._checked: Any = None
        self.scratch = Scratch()
        self.frozen = False  # while set, the weights are not looked at again

    @property
    def kernel(self) -> str:
        return fastest_kernel(self._lens.device, self._lens.dtype)

    def why_padded(self) -> str | None:
        """Why the next batch must go through the model's own hooks; None when it need not."""
        if not (self._fast and self.cache):
            return "fast=False or cache=False was asked for"
        if self._lens.user_hooks():
            return "the model has hooks attached"
        if not self.frozen and self._fingerprint() != self._checked:
            self._twin = None
            try:
                self._twin, self._refusal = self._checked_twin(), None
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # any architecture may come, and the other route is right for all
                self._refusal = f"the fast route does not fit this model: {error}"
            self._checked = self._fingerprint()
        return self._refusal

    def open(self, rows: Sequence[Row], steps: int) -> Batch:
        """A batch of rows that will take up to `steps` more tokens."""
        if self.why_padded() is None and self._twin is not None:
            return PackedBatch(self._twin, rows, steps, self._lens.device, self.scratch)
        return PaddedBatch(self._lens, rows, steps, self.kernel, self.cache)

    def _fingerprint(self) -> Any:
        """Changes whenever the twin could have gone stale. Edits to the tensors it shares reach it anyway."""
        weights = [w.detach() for w in self._lens.model.parameters()]
        own = [w for w in weights if self._twin is not None and w.data_ptr() not in self._twin.shared]
        sums = torch.stack([w.sum(dtype=torch.float32) for w in own]).tolist() if own else []
        return ([w.data_ptr() for w in weights], sums, len(self._lens.modules()), repr(vars(self._lens.model.cfg)))

    def _checked_twin(self) -> BridgeTwin | HookedTwin:
        lens = self._lens
        if len({weight.device for weight in lens.model.parameters()}) > 1:
            raise NotImplementedError("it is split over devices")
        twin = (HookedTwin if lens.wrapped is None else BridgeTwin)(lens, self.kernel)
        middle = lens.n_layers // 2
        writes = [Write(Site("resid", middle), "check", 1.0, torch.linspace(-1, 1, lens.d_model))]
        if lens.widths[middle]:
            writes.append(Write(Site("mlp", middle), 0, 10.0))
        text = self._text
        rows = [Row(text), Row(text[:4] + text[:3:-1][:3], tuple(writes))]

        # Half precision would hide a real difference in rounding noise, so both sides run in fp32.
        with widened(lens.dtype), torch.no_grad():
            batch = PackedBatch(twin, rows, 1, lens.device, Scratch())
            batch.prefill({})
            ours = batch.step([0, 1], text[:2], {}).logits()
            whole = [Row(row.prompt, row.writes, (token,)) for row, token in zip(rows, text, strict=False)]
            theirs = PaddedBatch(lens, whole, 0, "torch", cache=False).prefill({}).logits()
        if not (gap := _relative_gap(ours, theirs)) < TOLERANCE:
            raise ValueError(f"its logits differ from the model's own by {gap:.1%}")
        return twin


def _relative_gap(ours: Float[Tensor, "row vocab"], theirs: Float[Tensor, "row vocab"]) -> float:
    ours, theirs = (logits.log_softmax(-1).nan_to_num(nan=torch.nan, neginf=0.0) for logits in (ours, theirs))
    return float((ours - theirs).square().mean().sqrt() / theirs.std())
