"""Load a checkpoint as a text-only TransformerLens model."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from tl_window.engine.devices import chosen_device
from tl_window.engine.neurons import MERGE


def load(
    name_or_folder: str | PathLike[str],
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    revision: str | None = None,
) -> Any:
    """Load a Hugging Face checkpoint as a text-only `TransformerBridge`.

    Unless told, it goes to a CUDA GPU if there is one, in the checkpoint's dtype, and otherwise to the CPU in
    fp32. Under torchrun each process takes its own GPU. `device="auto"` splits a large model over all GPUs.
    """
    from transformer_lens.model_bridge import TransformerBridge
    from transformers.utils import cached_file

    name = str(name_or_folder)
    device = chosen_device(device)
    weights_dtype = _dtype(dtype) or (torch.float32 if device == "cpu" else "auto")
    model = _loader(name, revision).from_pretrained(
        name,
        revision=revision,
        dtype=weights_dtype,
        attn_implementation="eager",
        device_map=None if device == "cpu" else device,
    )
    # Given a multimodal model, TransformerLens may run `pip install torchvision`. It only ever gets the text half.
    model = _text_only(model)
    model.config.architectures = [type(model).__name__]
    if not Path(name).is_dir():
        model.config._commit_hash = Path(cached_file(name, "config.json", revision=revision)).parent.name
    return TransformerBridge.boot_transformers(
        name, hf_model=model.eval(), dtype=model.dtype, revision=revision, device=None if device == "auto" else device
    )


def _loader(name: str, revision: str | None) -> Any:
    """The transformers class that loads a checkpoint, if that is or holds a decoder-only language model."""
    import transformers as hf
    from transformers.utils import find_adapter_config_file

    try:
        is_adapter = find_adapter_config_file(name, revision=revision) is not None
        config = None if is_adapter else hf.AutoConfig.from_pretrained(name, revision=revision)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Could not load the model {name!r}. Give a Hugging Face name such as "
            f"HuggingFaceTB/SmolLM2-360M-Instruct, or a folder that holds a config.json.\n{error}"
        ) from error
    if config is None:
        raise ValueError(f"{name} is an adapter, such as a LoRA. {MERGE} Then save that model, and load it.")

    family, text = type(config), config.get_text_config()
    if config.is_encoder_decoder or family in hf.MODEL_FOR_MASKED_LM_MAPPING:
        raise ValueError(f"{name} ({config.model_type}) has an encoder. Use a decoder-only model.")
    if family in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        return hf.AutoModelForCausalLM
    if family not in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise ValueError(f"{name} ({config.model_type}) does not generate text. Use a decoder-only language model.")
    if type(text) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(
            f"{name} is a vision-language model, and transformers cannot run its text half ({text.model_type}) as a "
            "language model of its own. Use a text-only model of the same family."
        )
    return hf.AutoModelForImageTextToText


def _dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is None:
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(f"There is no floating-point dtype {dtype!r}. Choose float32, bfloat16 or float16.")
    return found


def _text_only(model: Any) -> Any:
    """The language model inside a multimodal wrapper, as a causal model of its own."""
    from transformers import AutoModelForCausalLM

    language_model = getattr(model.base_model, "language_model", None)
    if language_model is None:
        return model
    with torch.device("meta"):
        text = AutoModelForCausalLM.from_config(model.config.get_text_config(), attn_implementation="eager")
    setattr(text, text.base_model_prefix, language_model)
    text.lm_head, text.generation_config = model.lm_head, model.generation_config
    return text
