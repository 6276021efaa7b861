"""Run a mixture's routed experts, in a way that shows their neurons."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from einops import rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_window.engine.cpu.kernels import KERNELS, Kernel


class Visits(NamedTuple):
    """Each time that a `token` went to an `expert`, with its routing `weight`, in the order of the experts."""

    token: Int[Tensor, "visit"]
    expert: Int[Tensor, "visit"]
    weight: Float[Tensor, "visit"]


AtNeurons = Callable[[Tensor, Visits], Tensor]  # takes and gives the activations `[visit d_expert]`


def is_expert_stack(module: nn.Module) -> bool:
    """Whether this is transformers' usual store of a block's experts, with nothing after their down-projections."""
    layout = vars(module)
    return "is_transposed" in layout and "has_gate" in layout and not layout.get("has_post_expert_norm")


def matrices(experts: Any, name: str) -> Float[Tensor, "expert d_out d_in"]:
    """One projection of every expert, as the model's own tensor."""
    weights = getattr(experts, name).detach()
    return weights.mT if experts.is_transposed else weights


class ExpertsForward:
    """What a stack of `experts` computes, with the chosen kernel, and with any number of derivatives."""

    def __init__(self, experts: Any, kernel: Kernel, at_neurons: AtNeurons | None = None) -> None:
        self._experts = experts
        self._linear = KERNELS[kernel]
        self._at_neurons = at_neurons

    def __call__(
        self,
        hidden_states: Float[Tensor, "token d_model"],
        top_k_index: Int[Tensor, "token chosen"],
        top_k_weights: Float[Tensor, "token chosen"],
    ) -> Float[Tensor, "token d_model"]:
        experts, chosen = self._experts, top_k_index.shape[1]
        expert, order = top_k_index.flatten().sort(stable=True)
        visits = Visits(order // chosen, expert, top_k_weights.flatten()[order])
        counts = expert.bincount().tolist()

        inputs = hidden_states.index_select(0, visits.token)
        if experts.has_gate:
            neurons = experts._apply_gate(self._project("gate_up_proj", inputs, counts))
        else:
            neurons = experts.act_fn(self._project("up_proj", inputs, counts))
        if self._at_neurons is not None:
            neurons = self._at_neurons(neurons, visits)
        outputs = self._project("down_proj", neurons, counts) * visits.weight[:, None]
        by_token = rearrange(outputs.index_select(0, order.argsort()), "(token k) d -> token k d", k=chosen)
        return reduce(by_token, "token k d -> token d", "sum").to(hidden_states.dtype)

    def _project(
        self, name: str, x: Float[Tensor, "visit d_in"], counts: Sequence[int]
    ) -> Float[Tensor, "visit d_out"]:
        weights = matrices(self._experts, name)
        biases = getattr(self._experts, f"{name}_bias").detach() if self._experts.has_bias else [None] * len(weights)
        parts = enumerate(x.split(list(counts)))
        return torch.cat([self._linear(own, weights[expert], biases[expert]) for expert, own in parts if len(own)])


@contextmanager
def running(experts: nn.Module, forward: ExpertsForward) -> Iterator[None]:
    """Inside, the experts compute by this `forward`. They have no module between their projections to hook."""
    own = vars(experts).pop("forward", None)
    vars(experts)["forward"] = forward
    try:
        yield
    finally:
        del vars(experts)["forward"]
        if own is not None:
            vars(experts)["forward"] = own
