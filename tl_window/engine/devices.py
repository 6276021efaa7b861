"""Which device a model goes to, and how data gets there."""

import os

import torch
from torch import Tensor

from tl_window.core.wording import setting


def chosen_device(asked: str | torch.device | None) -> str:
    """A device that exists here, or `auto`. By default it is TransformerLens's choice, which distrusts a Mac's GPU."""
    from transformer_lens.utilities import get_device

    name = str(get_device() if asked is None else asked)
    if name == "auto":
        return name
    if name == "cuda" and "LOCAL_RANK" in os.environ:  # under torchrun, each process has a GPU of its own
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.device(name)
        backend = torch.get_device_module(device.type)
    except RuntimeError:
        raise ValueError(f"There is no device {name!r}. Choose cpu, cuda, cuda:1, mps or auto.") from None
    if not backend.is_available():
        raise ValueError(
            f"PyTorch finds no {device.type.upper()} device here. Use {setting('device', 'cpu')}, or install a build "
            "of PyTorch for your GPU."
        )
    if device.index and 0 < backend.device_count() <= device.index:
        raise ValueError(
            f"There is no {name}: this machine has {backend.device_count()} of its kind. Choose one of those, and "
            "start no more processes than that."
        )
    return name


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """A copy on the device. Only CUDA is not waited for: MPS would read a temporary after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")
