"""Steering vectors in other programs' files: llama.cpp's and repeng's control vectors, and safetensors."""

import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf
import safetensors.torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor

from tl_window.core.checks import MAX_FILE_BYTES, whole_numbers
from tl_window.core.directions import Direction, Numbers
from tl_window.core.hook_names import hook_leaving, layer_label
from tl_window.storage.files import PathLike

GGUF, SAFETENSORS = ".gguf", ".safetensors"
ARCHITECTURE = "controlvector"
Pushes = Mapping[int, Float[Tensor, "d_model"]]  # what is added to the residual that leaves each layer


def is_vector_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() in (GGUF, SAFETENSORS)


def read_direction(path: PathLike, layers: int | Iterable[int] | None = None, name: str | None = None) -> Direction:
    """The vectors of a llama.cpp or repeng control vector (`.gguf`), or of a `.safetensors` file whose keys are hook
    names, as one direction. `layers` keeps only some, as repeng's `layer_ids` do.

    A strength of s in those programs is the dose `g = s / subject.budget(direction)`.
    """
    path = Path(path).expanduser()
    if not is_vector_file(path):
        raise ValueError(f"{path} is no {GGUF} or {SAFETENSORS} file. Load it yourself, and make a tw.Direction.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, so it holds a model and no steering vector.")
    vectors = _from_gguf(path) if path.suffix.lower() == GGUF else _from_safetensors(path)
    try:
        whole = Direction(vectors, name=name or path.stem)
    except ValueError as error:
        raise ValueError(f"{path} holds no usable steering vector. {error}") from None
    if layers is None:
        return whole
    band = whole_numbers("layers", layers)
    if not band or not set(band) <= set(whole.vectors):
        held = ", ".join(map(layer_label, whole.vectors))
        raise ValueError(f"{path} does not have a vector at each of the layers {band!r:.80}. Choose from {held}.")
    return Direction({hook_leaving(layer): whole.vectors[layer] for layer in band}, name=whole.name)


def _damaged(path: Path) -> ValueError:
    return ValueError(f"{path} is cut short, damaged, or not a {path.suffix} file. Copy or export it again.")


class _BoundedReader(gguf.GGUFReader):
    """The library reads on past the end of a file, for as long as a damaged count tells it to."""

    def _get(self, offset: int, *args: Any, **kwargs: Any) -> Any:
        if offset > len(self.data):
            raise ValueError("past the end")
        return super()._get(offset, *args, **kwargs)


def _from_gguf(path: Path) -> dict[str, Numbers]:
    try:
        tensors = _BoundedReader(path).tensors
    except (ValueError, LookupError, OverflowError) as error:
        raise _damaged(path) from error
    vectors: dict[str, Numbers] = {}
    for tensor in tensors:
        match = re.fullmatch(r"direction\.(\d+)", tensor.name)
        if match is None or tensor.data.dtype.kind != "f":
            raise ValueError(
                f"{path} is no control vector: it has the tensor {tensor.name!r:.60} in {tensor.tensor_type.name}, "
                "where each should be direction.LAYER in F32."
            )
        vectors[hook_leaving(int(match[1]))] = tensor.data
    return vectors


def _from_safetensors(path: Path) -> dict[str, Numbers]:
    try:
        return dict(safetensors.torch.load(path.read_bytes()))
    except SafetensorError as error:
        raise _damaged(path) from error


def as_gguf(pushes: Pushes, family: str) -> bytes:
    """A llama.cpp control vector, which that program adds after the same zero-based block."""
    if min(pushes) < 1:
        raise ValueError(
            "llama.cpp adds no control vector to the embedding or after layer 0. Export a folder or a .safetensors "
            "file, or use a later layer."
        )
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder) / f"draft{GGUF}"
        writer = gguf.GGUFWriter(draft, ARCHITECTURE)
        writer.add_string(f"{ARCHITECTURE}.model_hint", family)
        writer.add_uint32(f"{ARCHITECTURE}.layer_count", len(pushes))
        for layer, push in pushes.items():
            writer.add_tensor(f"direction.{layer}", push.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return draft.read_bytes()


def as_safetensors(pushes: Pushes, about: Mapping[str, str]) -> bytes:
    """Each vector under the name of the hook point at which it is added."""
    return safetensors.torch.save({hook_leaving(layer): push for layer, push in pushes.items()}, dict(about))
