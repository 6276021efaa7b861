"""A stage's nodes on the device, in the chunks that go through a block together."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from tl_window.core.batching import even_slices
from tl_window.core.stats import Ints
from tl_window.engine.devices import sent_to
from tl_window.engine.packed.attention import AttentionLayout
from tl_window.engine.packed.hooks import PaddedView
from tl_window.engine.packed.trie import Nodes

CHUNK_NODES = {"cpu": 1024}  # keeps a block's temporaries in the processor's cache


def chunk_nodes(device: torch.device) -> int:
    """The most nodes that go through a block together."""
    return CHUNK_NODES.get(device.type, 16384)


@dataclass
class Chunk:
    """The nodes that go through a block together."""

    part: slice
    row: Int[Tensor, "node"]
    position: Int[Tensor, "node"]
    origin: Int[Tensor, "node"]
    layout: AttentionLayout


class Stage:
    """A stage's new nodes, on the device. `origin` says which embedded token each stands for."""

    def __init__(
        self, nodes: Nodes, origin: Ints, reads: Ints, slots: Int[Tensor, "row position"], grows: bool
    ) -> None:
        self.nodes = nodes
        self._slots = slots
        self._grows = grows
        by_token = np.stack([nodes.token_row, nodes.token_position, nodes.offset + nodes.of_token])
        by_node = np.stack([nodes.row, nodes.position, origin])
        (token_row, token_position, slot), (self.row, self.position, self._origin), self.read = (
            sent_to(slots.device, torch.from_numpy(array)) for array in (by_token, by_node, nodes.of_token[reads])
        )
        slots[token_row, token_position] = slot

    @cached_property
    def chunks(self) -> list[Chunk]:
        # Autograd cannot follow writes into the KV cache, so a differentiated pass runs in one piece.
        pieces = 1 if torch.is_grad_enabled() else ceil(len(self.row) / chunk_nodes(self._slots.device))
        return [self._chunk(part) for part in even_slices(len(self.row), pieces)]

    @cached_property
    def whole(self) -> Chunk:
        return self._chunk(slice(0, len(self.row)))

    @cached_property
    def padded(self) -> PaddedView:
        return PaddedView(self.nodes, self._grows, self._slots.device)

    def _chunk(self, part: slice) -> Chunk:
        layout = AttentionLayout(self.nodes.row[part], self.nodes.position[part], self._slots)
        return Chunk(part, self.row[part], self.position[part], self._origin[part], layout)
