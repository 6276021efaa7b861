"""Places in the residual stream, by TransformerLens's hook names and by our layer numbers."""

import re

EMBEDDING = -1  # the layer whose residual is the embedding's output, which enters block 0
EMBEDDING_HOOKS = ("hook_embed", "embed.hook_out")
ENTERING = r"blocks\.(\d+)\.hook_(?:resid_pre|in)"
LEAVING = r"(?:blocks\.(\d+)\.hook_(?:resid_post|out)|(?:model\.layers|transformer\.h)\.(\d+))"
MLP_OUTPUT = r"blocks\.(\d+)\.hook_mlp_out"


def residual_layer(hook: str) -> int | None:
    """The layer whose outgoing residual is what this hook shows; None if it shows anything else."""
    if match := re.fullmatch(ENTERING, hook):
        return int(match[1]) - 1
    if match := re.fullmatch(LEAVING, hook):
        return int(match[1] or match[2])
    return None


def written_layer(hook: str) -> int:
    """The layer whose outgoing residual a vector joins when it is added at this hook."""
    if hook in EMBEDDING_HOOKS:
        return EMBEDDING
    if match := re.fullmatch(MLP_OUTPUT, hook):
        return int(match[1])
    if (layer := residual_layer(hook)) is None:
        raise ValueError(
            f"A vector cannot be dosed at {hook!r:.80}: doses join the residual between blocks. Use hook_embed, or a "
            "name such as blocks.5.hook_resid_pre, blocks.5.hook_mlp_out or blocks.5.hook_resid_post."
        )
    return layer


def hook_leaving(layer: int) -> str:
    """The usual name of the residual that leaves a layer."""
    return "blocks.0.hook_resid_pre" if layer == EMBEDDING else f"blocks.{layer}.hook_resid_post"


def layer_label(layer: int) -> str:
    """How a target's name gives its layer."""
    return "embed" if layer == EMBEDDING else f"L{layer}"
