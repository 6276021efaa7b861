"""Edit and read a block's neurons while the block runs, whether they are dense, routed or shared."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_window.engine.cpu.kernels import Kernel
from tl_window.engine.edits import BatchEdits
from tl_window.engine.experts import ExpertsForward, Visits, matrices, running
from tl_window.engine.rows import Site


class NeuronModules(NamedTuple):
    """Where a block's neurons are: in its routed `experts`, and then at the input of `down`, the down-projection of a
    dense MLP or of a shared expert. The sigmoid of `gate` scales what a shared expert gives."""

    experts: Any = None
    down: Any = None
    gate: nn.Module | None = None


class NeuronTap:
    """One pass of some tokens, each with its `row` and `position`, through the neurons of one `layer`."""

    def __init__(
        self,
        modules: NeuronModules,
        layer: int,
        edits: BatchEdits,
        row: Int[Tensor, "token"],
        position: Int[Tensor, "token"],
    ) -> None:
        self._modules = modules
        self._site = Site("mlp", layer)
        self._edits = edits
        self._row = row
        self._position = position
        self._n_experts, _, self._d_expert = (
            (0, 0, 0) if modules.experts is None else matrices(modules.experts, "down_proj").shape
        )
        self._routed: tuple[Tensor, Visits] | None = None
        self._unrouted: Tensor | None = None
        self._gate: Tensor | None = None

    @contextmanager
    def attached(self, kernel: Kernel) -> Iterator[None]:
        """Inside, the block must run once."""
        experts, down, gate = self._modules
        with ExitStack() as stack:
            if experts is not None:
                stack.enter_context(running(experts, ExpertsForward(experts, kernel, self._at_experts)))
            if down is not None:
                stack.enter_context(down.register_forward_pre_hook(self._at_down))
            if gate is not None:
                stack.enter_context(gate.register_forward_hook(self._at_gate))
            yield
        seen = self._routed, self._unrouted, self._gate
        if any(module is not None and values is None for module, values in zip(self._modules, seen, strict=True)):
            raise RuntimeError(
                f"Layer {self._site.layer} ran without calling the modules that hold its neurons, so they cannot be "
                "read or dosed by their activations. See docs/models.md for the models that can."
            )

    def values(self, site: Site) -> Float[Tensor, "token n"]:
        """What the pass showed at the layer's `mlp` or `routing` site."""
        parts = []
        if self._routed is not None:
            neurons, visits = self._routed
            weight = visits.weight[:, None].to(neurons)
            visited = weight if site.kind == "routing" else neurons * weight
            grid = visited.new_zeros(len(self._row), self._n_experts, visited.shape[1])
            grid[visits.token, visits.expert] = visited
            parts.append(rearrange(grid, "token expert n -> token (expert n)"))
        if self._unrouted is not None:
            shown = torch.ones_like(self._unrouted[:, :1]) if site.kind == "routing" else self._unrouted
            parts.append(shown if self._gate is None else shown * self._gate)
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def _at_experts(self, neurons: Float[Tensor, "visit d_expert"], visits: Visits) -> Float[Tensor, "visit d_expert"]:
        token, expert = (own.to(self._row.device) for own in (visits.token, visits.expert))
        edited = self._edits.apply(
            self._site, neurons, self._row[token], self._position[token], expert * self._d_expert
        )
        self._routed = edited, visits
        return edited

    def _at_down(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        (given,) = inputs
        real = given.flatten(0, -2)[: len(self._row)].contiguous()  # blank tokens may follow
        first = self._n_experts * self._d_expert
        self._unrouted = self._edits.apply(self._site, real, self._row, self._position, first)
        return self._unrouted.view(*given.shape[:-2], -1, given.shape[-1])

    def _at_gate(self, _: nn.Module, _inputs: object, logits: Tensor) -> None:
        self._gate = logits.flatten(0, -2).sigmoid()
