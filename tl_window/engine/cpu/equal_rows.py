"""Rows with one text have the same states below their doses, so the model's own pass need multiply those only once."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

MOST_DISTINCT = 0.8  # the share of rows above which looking for equal ones does not pay


class EqualRowsOnce:
    """A `product` for one pass over some `tokens`. It compares the values, so any hook may tell such rows apart."""

    def __init__(self, product: Callable[..., Tensor], tokens: Int[Tensor, "row position"]) -> None:
        self._product = product
        self._each = torch.arange(len(tokens), device=tokens.device)
        texts, text_of_row = tokens.unique(dim=0, return_inverse=True)
        first_rows = self._each.new_empty(len(texts))
        self._first_alike = first_rows.scatter_reduce(0, text_of_row, self._each, "amin", include_self=False)[
            text_of_row
        ]
        self._pays = len(texts) <= MOST_DISTINCT * len(tokens)

    def __call__(
        self,
        x: Float[Tensor, "*token d_in"],
        weight: Float[Tensor, "d_out d_in"],
        bias: Float[Tensor, "d_out"] | None = None,
    ) -> Float[Tensor, "*token d_out"]:
        if not (self._pays and x.is_cpu and x.ndim == 3 and len(x) == len(self._first_alike)):
            return self._product(x, weight, bias)
        is_same = (x == x[self._first_alike]).flatten(1).all(1)
        distinct, source = self._first_alike.where(is_same, self._each).unique(return_inverse=True)
        self._pays = len(distinct) <= MOST_DISTINCT * len(x)  # rows that have parted do not meet again
        return self._product(x[distinct], weight, bias)[source]
