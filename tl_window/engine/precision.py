"""Run a half-precision model in fp32, without changing it or holding a second copy of its weights."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

HALF = (torch.float16, torch.bfloat16)
SLAB = 2**22  # the most numbers of a linear layer that are upcast at once; an unembedding has hundreds of times more


class _View(NamedTuple):
    """How to make a view of a weight's fp32 copy again."""

    weight: Tensor
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Widen(TorchFunctionMode):
    """Upcasts each half-precision tensor as an operation meets it, and forgets the copy afterwards."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[int, Tensor] = {}  # a live copy's address, and the weight it was made from

    def _copy(self, weight: Tensor) -> Tensor:
        wide = weight.detach().float()
        if wide.ndim > 1:
            storage = wide.untyped_storage()
            self._sources[storage.data_ptr()] = weight
            weakref.finalize(storage, self._sources.pop, storage.data_ptr(), None)
        return wide

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in HALF:
            return self._copy(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._widen, value))
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if name in _UNTOUCHED or is_in_place:
            return func(*args, **kwargs)
        if name in _LOOKUPS:  # upcast the few rows that are taken; a slice may be large, and waits for its use
            taken = func(*args, **kwargs)
            return taken if isinstance(taken, Tensor) and taken._is_view() else self._widen(taken)
        if name == "linear" and not kwargs:
            return self._linear(*args)
        return func(*self._widen(args), **{key: self._widen(value) for key, value in kwargs.items()})

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x, bias = self._widen((x, bias))
        if weight.dtype not in HALF or weight.numel() <= SLAB:
            return linear(x, self._widen(weight), bias)
        slabs = weight.split(max(SLAB // weight.shape[1], 1))
        output = torch.cat([linear(x, self._copy(slab)) for slab in slabs], -1)
        return output if bias is None else output + bias

    def pack(self, saved: Tensor) -> Tensor | _View:
        """Have autograd keep the half-precision weight in place of its copy."""
        source = self._sources.get(saved.untyped_storage().data_ptr())
        return (
            saved.detach()
            if source is None
            else _View(source, saved.shape, saved.stride(), int(saved.storage_offset()))
        )

    def unpack(self, packed: Tensor | _View) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        return self._copy(packed.weight).as_strided(packed.shape, packed.stride, packed.offset)


# Operations that compute nothing, and would only make copies.
_UNTOUCHED = {
    *("__get__", "__set__", "__setitem__", "__len__", "size", "dim", "numel", "stride", "data_ptr", "element_size"),
    *("is_floating_point", "detach", "contiguous", "permute", "transpose", "reshape", "view", "untyped_storage"),
}
_LOOKUPS = {"embedding", "__getitem__"}


@contextmanager
def widened(dtype: torch.dtype) -> Iterator[None]:
    """Compute in fp32 inside, if the model's `dtype` is narrower."""
    if dtype not in HALF:
        yield
        return
    mode = _Widen()
    with mode, torch.autograd.graph.saved_tensors_hooks(mode.pack, mode.unpack):
        yield
