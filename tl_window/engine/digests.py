"""Digests of tensors, which tell whether any bit has changed."""

from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data


def digest_of(tensors: Iterable[Tensor], settings: str = "") -> str:
    digest = xxhash.xxh3_128(settings.encode())
    for tensor in tensors:
        digest.update(bytes_of(tensor))
    return digest.hexdigest()
