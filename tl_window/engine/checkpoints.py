"""A checkpoint that plain transformers loads, with a dose built into its biases."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor, nn

from tl_window.core.hook_names import EMBEDDING
from tl_window.core.replies import Tokens
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.neurons import DOWN_PROJECTION, MERGE, is_adapter, is_plain_linear, unwrapped
from tl_window.engine.own_hooks import OwnHooksBatch
from tl_window.engine.precision import HALF, widened
from tl_window.engine.readout import relative_gap
from tl_window.engine.rows import Edit, Row
from tl_window.engine.text import Tokenizer

TOLERANCE, HALF_TOLERANCE = 2e-3, 3e-2  # in half precision, the bias itself is rounded
OTHER_FORMATS = "Export a .gguf or .safetensors file."


def source_of(adapter: ModelAdapter) -> str:
    """The name or folder that the model was loaded from; empty if that is not known."""
    return getattr(adapter.wrapped, "name_or_path", "") or adapter.model.tokenizer.name_or_path


@torch.no_grad()
def save_steered(
    adapter: ModelAdapter, tokenizer: Tokenizer, edits: Sequence[Edit], text: Tokens, folder: Path
) -> None:
    """Write the model with these edits in its weights, once it gives the dosed model's logits on a `text`."""
    if adapter.user_hooks():
        raise ValueError(f"The model has hooks attached, which a checkpoint cannot hold. Remove them. {OTHER_FORMATS}")
    plain = _plain_model(adapter, {edit.site.layer for edit in edits})
    for edit in edits:
        _build_in(plain, adapter, edit)

    row = Row(text[:1], tuple(edits), text[1:], reads=tuple(range(len(text))))
    with widened(adapter.dtype):
        dosed = OwnHooksBatch(adapter, [row], 0, "torch", cache=False).prefill({}).logits().cpu()
        gap = relative_gap(plain(torch.tensor([text]), use_cache=False).logits[0], dosed)
    if not gap < (HALF_TOLERANCE if adapter.dtype in HALF else TOLERANCE):
        raise ValueError(
            f"With the dose in a bias, the checkpoint's logits differ from the dosed model's by {gap:.1%}. Either this "
            f"family has no bias that reaches the residual unchanged, or its weights were processed. {OTHER_FORMATS}"
        )
    try:
        plain.save_pretrained(folder)
    except SafetensorError as error:  # how that library reports a full disk
        raise OSError(str(error)) from error
    _tokenizer_to_save(adapter, tokenizer).save_pretrained(folder)


def _plain_model(adapter: ModelAdapter, layers: set[int]) -> Any:
    """A transformers model on the CPU, with room for a dose at some `layers`. It shares the model's tensors."""
    from transformers import AutoModelForCausalLM

    source = adapter.wrapped
    if source is None:  # a HookedTransformer keeps its weights in a form of its own
        source = AutoModelForCausalLM.from_pretrained(source_of(adapter), dtype=adapter.dtype)
    config = copy.deepcopy(source.config)
    config._output_attentions = False
    if hasattr(config, "mlp_bias") and layers != {EMBEDDING}:
        config.mlp_bias = True
    if EMBEDDING in layers:
        config.tie_word_embeddings = False
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(config, dtype=adapter.dtype, attn_implementation="eager").eval()
    _fill(plain, source)
    plain.generation_config = copy.deepcopy(source.generation_config)
    return plain


def _fill(empty: nn.Module, source: Any) -> None:
    """Give an empty module the tensors of its counterpart, and zeros for a bias that the counterpart lacks."""
    source = unwrapped(source)
    if is_adapter(source):
        raise ValueError(f"The model has an adapter, which a plain checkpoint cannot hold. {MERGE}")
    is_linear = type(empty).__name__ in ("Linear", "Conv1D")
    for name, blank in [*empty.named_parameters(recurse=False), *empty.named_buffers(recurse=False)]:
        own = getattr(source, name, None)
        if own is None and name == "bias":
            own = torch.zeros_like(blank, device="cpu")
        if own is None or own.is_meta or own.shape != blank.shape or (is_linear and not is_plain_linear(source)):
            raise ValueError(f"The model's weights are quantised or offloaded. Load it whole. {OTHER_FORMATS}")
        _set(empty, name, own.detach().cpu())
    for name, child in empty.named_children():
        _fill(child, getattr(source, name))


def _set(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a tensor, and leave the old one as it is: it may be the model's own."""
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if name in module._parameters else tensor)


def _add(module: nn.Module, name: str, shift: Float[Tensor, "... d_model"]) -> None:
    own = getattr(module, name)
    _set(module, name, (own.float() + shift).to(own.dtype))


def _build_in(plain: Any, adapter: ModelAdapter, edit: Edit) -> None:
    layer = edit.site.layer
    if layer == EMBEDDING:
        assert edit.vector is not None
        embedding = plain.get_input_embeddings()
        gain = getattr(embedding, "embed_scale", 1.0) * getattr(plain.config, "embedding_multiplier", 1.0)
        _add(embedding, "weight", edit.amount * edit.vector / gain)
        return

    owner, name = _last_bias(plain, layer, adapter.sizes.n_layers)
    neurons = adapter.neurons[layer]
    if edit.vector is not None:  # in a mixture every expert gets it, and their routing weights add up to 1
        _add(owner, name, edit.amount * edit.vector / neurons.gain)
        return
    assert isinstance(edit.source, int)
    shift = torch.zeros(getattr(owner, name).shape)
    if neurons.expert_widths:
        expert, index = divmod(edit.source, neurons.expert_widths[0])
        shift[expert] = neurons.down_projection(expert)[index]
    else:
        shift[:] = neurons.down_projection()[edit.source]
    _add(owner, name, edit.amount * shift)


def _last_bias(plain: Any, layer: int, n_layers: int) -> tuple[nn.Module, str]:
    """The module that holds the bias of a block's down-projection, and that bias's name."""
    blocks = next(own for own in plain.modules() if isinstance(own, nn.ModuleList) and len(own) == n_layers)
    for path, module in blocks[layer].named_modules():
        if hasattr(module, "down_proj_bias"):
            return module, "down_proj_bias"
        is_down = path.rpartition(".")[2] in DOWN_PROJECTION and "att" not in path
        if is_down and module.bias is not None:
            return module, "bias"
    raise ValueError(
        f"In transformers, {plain.config.model_type} has no bias at the end of layer {layer}'s MLP, so a checkpoint "
        f"has no place for this dose. {OTHER_FORMATS}"
    )


def _tokenizer_to_save(adapter: ModelAdapter, tokenizer: Tokenizer) -> Any:
    """TransformerLens makes a tokenizer add a BOS. That is right only for plain text to which it would add one too."""
    from transformers import AutoTokenizer

    own = adapter.model.tokenizer
    if not own.name_or_path or (not tokenizer.chat and tuple(own.encode("a")) == tokenizer.prompt("a")):
        return own
    published = AutoTokenizer.from_pretrained(own.name_or_path)
    published.chat_template = own.chat_template
    return published if len(published) == len(own) else own
