"""Draw each row's next token with that row's own random numbers, so that a draw does not depend on its batch."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from tl_window.core.sampling import Sampling
from tl_window.core.stats import Ints
from tl_window.engine.devices import sent_to
from tl_window.engine.readout import NOT_FINITE, Readout
from tl_window.engine.rows import Row

BLOCK = 256  # tokens


class Sampler:
    """Chooses tokens for the rows of one batch. Rows with one prompt and draw number get the same random numbers,
    whatever their doses, which pairs their replies and lets them share work for as long as they agree."""

    def __init__(self, sampling: Sampling, rows: Sequence[Row]) -> None:
        self._sampling = sampling
        drawing = [] if sampling.is_greedy else rows
        self._generators = [np.random.default_rng([sampling.seed, row.draw, *row.prompt]) for row in drawing]

    def next_tokens(self, readout: Readout, live: Ints) -> Ints:
        """A token, or `NOT_FINITE`, for each of the rows numbered in `live`."""
        if self._sampling.is_greedy:
            return np.array(readout.greedy())
        return torch.cat([self._draw(logits, live[part]) for part, logits in readout.logits_in_parts()]).cpu().numpy()

    def _draw(self, logits: Float[Tensor, "row vocab"], rows: Ints) -> Int[Tensor, "row"]:
        top = logits.amax(-1, keepdim=True)
        weights = logits.float().sub_(top).div_(max(self._sampling.temperature, 1e-30)).exp_()
        tokens = self._draw_by_weight(weights, rows)
        if self._sampling.top_p < 1:
            self._redraw_the_tail(tokens, weights, rows)
        return tokens.where(top[:, 0].isfinite(), NOT_FINITE)

    def _redraw_the_tail(self, tokens: Int[Tensor, "row"], weights: Float[Tensor, "row vocab"], rows: Ints) -> None:
        """A token is outside top-p if the likelier ones have that much already. It is then drawn again from those,
        which is exact, and spares sorting the vocabulary."""
        limits = self._sampling.top_p * weights.sum(-1)
        unsettled = torch.arange(len(rows), device=tokens.device)
        while len(unsettled):
            likelier = weights * (weights > weights.gather(1, tokens[unsettled, None]))
            is_outside = likelier.sum(-1) >= limits[unsettled]
            unsettled, weights = unsettled[is_outside], likelier[is_outside]
            if len(unsettled):
                tokens[unsettled] = self._draw_by_weight(weights, rows[unsettled.tolist()])

    def _draw_by_weight(self, weights: Float[Tensor, "row vocab"], rows: Ints) -> Int[Tensor, "row"]:
        """Draw in proportion to the weights: first a block of tokens, and then a token in it.

        Each choice is the largest weight over an exponential time. Unlike a search in cumulative sums, that is not
        upset by the rounding that comes with another batch; and in two steps it takes few random numbers.
        """
        n_blocks = ceil(weights.shape[1] / BLOCK)
        missing = n_blocks * BLOCK - weights.shape[1]
        padded = pad(weights, (0, missing)) if missing else weights
        blocks = rearrange(padded, "row (block token) -> row block token", token=BLOCK)
        drawn = np.stack([self._generators[row].standard_exponential(n_blocks + BLOCK) for row in rows])
        times = sent_to(weights.device, torch.from_numpy(drawn).float())
        block = (blocks.sum(-1) / times[:, :n_blocks]).argmax(-1)
        in_block = blocks[torch.arange(len(block), device=block.device), block]
        return block * BLOCK + (in_block / times[:, n_blocks:]).argmax(-1)
