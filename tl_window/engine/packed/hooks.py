"""The user's hooks on the fast route. Each is shown the padded batch that the model's own pass would show it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from tl_window.engine.devices import sent_to
from tl_window.engine.packed.trie import Nodes


class HookPlace(NamedTuple):
    """A hook `point`, on the input or output of one `module` in a bare block. With no module, it is on the residual
    that enters the block."""

    point: nn.Module
    layer: int
    module: nn.Module | None = None
    on_input: bool = False


class StateWasSplit(Exception):
    """A hook told apart rows that share a state, so only the model's own forward pass can run it."""


class PaddedView:
    """A stage's nodes as `[row position]`."""

    def __init__(self, nodes: Nodes, pads_left: bool, device: torch.device) -> None:
        _, starts, counts = np.unique(nodes.token_row, return_index=True, return_counts=True)
        width = counts.max()
        padding = width - counts if pads_left else np.zeros_like(counts)
        token = starts[:, None] + (np.arange(width) - padding[:, None]).clip(0, counts[:, None] - 1)
        cell = np.arange(counts.sum()) + (np.arange(len(counts)) * width + padding - starts).repeat(counts)
        self._node_in_cell, self._cell_of_node, self._cell_of_token, self._node_of_token = (
            sent_to(device, torch.from_numpy(index))
            for index in (nodes.of_token[token], cell[nodes.first], cell, nodes.of_token)
        )

    def through(self, point: nn.Module, values: Float[Tensor, "node d"]) -> Float[Tensor, "node d"]:
        """What a hook point makes of the values."""
        by_cell = rearrange(point(values[self._node_in_cell]), "row position d -> (row position) d")
        by_node = by_cell[self._cell_of_node]
        if not torch.allclose(by_node[self._node_of_token], by_cell[self._cell_of_token], equal_nan=True):
            raise StateWasSplit
        return by_node

    @contextmanager
    def attached(self, places: Sequence[HookPlace]) -> Iterator[None]:
        """Inside, a block that is given all the nodes at once calls these points."""
        with ExitStack() as stack:
            for point, _, module, on_input in places:
                assert module is not None
                if on_input:
                    stack.enter_context(module.register_forward_pre_hook(partial(self._at_input, point)))
                else:
                    stack.enter_context(module.register_forward_hook(partial(self._at_output, point)))
            yield

    def _at_input(self, point: nn.Module, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return self._in_own_shape(point, inputs[0]), *inputs[1:]

    def _at_output(self, point: nn.Module, _: nn.Module, _inputs: object, output: Any) -> object:
        if isinstance(output, tuple):
            return self._in_own_shape(point, output[0]), *output[1:]
        return self._in_own_shape(point, output)

    def _in_own_shape(self, point: nn.Module, values: Tensor) -> Tensor:
        real = values.flatten(0, -2)[: len(self._cell_of_node)]  # blank tokens may follow
        return self.through(point, real).view(*values.shape[:-2], -1, values.shape[-1])
