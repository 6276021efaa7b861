"""A stage's nodes on the device, in the chunks that go through a block together."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_window.core.batching import even_slices
from tl_window.core.stats import Ints
from tl_window.engine.devices import sent_to
from tl_window.engine.packed.attention import AttentionLayout
from tl_window.engine.packed.hooks import PaddedView
from tl_window.engine.packed.trie import Nodes
from tl_window.engine.rows import Row

CHUNK_NODES = {"cpu": 1024}  # keeps a block's temporaries in the processor's cache


def chunk_nodes(device: torch.device) -> int:
    """The most nodes that go through a block together."""
    return CHUNK_NODES.get(device.type, 16384)


@dataclass
class Chunk:
    """The nodes that go through a block together. `origin` says which embedded token each stands for."""

    part: slice
    row: Int[Tensor, "node"]
    position: Int[Tensor, "node"]
    origin: Int[Tensor, "node"]
    slots: slice
    layout: AttentionLayout


@dataclass
class Entrance:
    """Each node's `source` among the nodes below. Those that are `joining` have none, but a `kept` residual."""

    source: Int[Tensor, "node"]
    joining: Int[Tensor, "joining"]
    kept: list[Tensor]

    def residuals(self, below: Float[Tensor, "below d_model"]) -> Float[Tensor, "node d_model"]:
        resid = below[self.source]
        if self.kept:
            resid[self.joining] = torch.cat(self.kept)
        return resid


@dataclass
class Stage:
    """A stage's new nodes. With no `entrance` they are the nodes below. The user's hooks are shown them `padded`."""

    row: Int[Tensor, "node"]
    position: Int[Tensor, "node"]
    read: Int[Tensor, "read"]
    chunks: list[Chunk]
    entrance: Entrance | None = None
    padded: PaddedView | None = None


def staged(nodes: Nodes, origin: Ints, reads: Ints, slots: Int[Tensor, "row position"], in_one_piece: bool) -> Stage:
    """Send nodes to the device, and note in `slots` where their tokens' keys and values will be cached."""
    by_token = np.stack([nodes.token_row, nodes.token_position, nodes.offset + nodes.of_token])
    by_node = np.stack([nodes.row, nodes.position, origin])
    (token_row, token_position, slot), (row, position, origins), read = (
        sent_to(slots.device, torch.from_numpy(array)) for array in (by_token, by_node, nodes.of_token[reads])
    )
    slots[token_row, token_position] = slot

    def chunk(part: slice) -> Chunk:
        layout = AttentionLayout(nodes.row[part], nodes.position[part], slots)
        own_slots = slice(nodes.offset + part.start, nodes.offset + part.stop)
        return Chunk(part, row[part], position[part], origins[part], own_slots, layout)

    pieces = 1 if in_one_piece else ceil(len(row) / chunk_nodes(slots.device))
    return Stage(row, position, read, [chunk(part) for part in even_slices(len(row), pieces)])


def entrance(below: Nodes, nodes: Nodes, rows: Sequence[Row], device: torch.device) -> Entrance | None:
    """Where rows part ways, or join with their kept residuals; None if neither happens."""
    source = below.of_token[nodes.first]
    if np.array_equal(source, np.arange(len(below.first))):
        return None
    joining = np.flatnonzero(source < 0)
    runs = np.split(joining, np.flatnonzero(np.diff(nodes.row[joining])) + 1) if len(joining) else []
    kept = [rows[nodes.row[run[0]]].undosed_at(int(nodes.position[run[0]]), len(run)) for run in runs]
    return Entrance(sent_to(device, torch.from_numpy(source)), sent_to(device, torch.from_numpy(joining)), kept)
