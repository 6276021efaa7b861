"""The features of a sparse autoencoder or a transcoder, as candidates in place of neurons."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import torch
from jaxtyping import Float
from safetensors import SafetensorError
from torch import Tensor

from tl_window.core.checks import check_count
from tl_window.core.directions import Direction, Numbers, as_float_tensor
from tl_window.core.hook_names import hook_leaving, layer_label, residual_layer, written_layer
from tl_window.core.wording import worded
from tl_window.engine import Engine, Site, digest_of

Encode = Callable[[Tensor], Tensor]
OTHER = "Use the model that the SAE was trained on."


class SaeLensModel(Protocol):
    """What is used of a `sae_lens.SAE`, so that SAELens need not be installed to name one."""

    cfg: Any
    W_dec: Tensor

    def encode(self, x: Tensor) -> Tensor: ...

    def state_dict(self) -> dict[str, Tensor]: ...


@dataclass(frozen=True, eq=False, repr=False)
class Features:
    """An SAE's or transcoder's features, for `among=`. Make them with `from_sae` or `from_tensors`.

    A feature's activation is what `encode` gives at the hook point that it `reads`, and its write is its row of the
    `decoder`, which joins the residual leaving `layer`. `features[123]` and `features["L12/SAE123"]` give one as a
    `Direction`. `trained_on` names the model, if that is known, and `digest` tells one SAE from another.
    """

    name: str
    reads: str
    layer: int
    encode: Encode
    d_in: int
    decoder: Float[Tensor, "feature d_model"]
    digest: str
    trained_on: str | None = None

    @classmethod
    def from_sae(
        cls, sae: SaeLensModel | str | PathLike[str], name: str | None = None, *, any_model: bool = False
    ) -> "Features":
        """The features of a SAELens SAE or transcoder, or of the folder that it was saved to, placed by its config.

        `any_model` allows a model other than the one that it was trained on, such as a fine-tune of that one.
        """
        if isinstance(sae, str | PathLike):
            sae = _load(Path(sae).expanduser())
        if not (hasattr(getattr(sae, "cfg", None), "metadata") and hasattr(sae, "encode") and hasattr(sae, "W_dec")):
            raise TypeError(
                f"Expected an SAE of SAELens 6 or later, not a {type(sae).__name__}. For plain tensors, use "
                "tw.Features.from_tensors(hook, encoder, decoder)."
            )
        about = sae.cfg.metadata
        if not about.hook_name:
            raise ValueError("This SAE does not say where it reads. Set sae.cfg.metadata.hook_name to its hook point.")
        if sae.cfg.architecture() == "temporal":
            raise ValueError("A temporal SAE reads whole sequences, and features here are read token by token.")
        if "batchtopk" in sae.cfg.architecture():
            raise ValueError(
                "In its training form, a BatchTopK SAE's activations depend on the rest of the batch. Save it with "
                "sae.save_inference_model(folder), and pass that folder."
            )
        is_transcoder = hasattr(sae.cfg, "d_out")
        if is_transcoder and not about.hook_name_out:
            raise ValueError("This transcoder does not say where it writes. Set sae.cfg.metadata.hook_name_out.")
        # TransformerLens can centre a model's writes, and an SAE that was trained so expects no mean.
        is_centred = bool((about.model_from_pretrained_kwargs or {}).get("center_writing_weights"))

        @torch.no_grad()
        def encode(values: Float[Tensor, "read d_in"]) -> Float[Tensor, "read feature"]:
            given = values - values.mean(-1, keepdim=True) if is_centred else values
            return sae.encode(given.to(sae.W_dec)).to_dense().to(values.device, torch.float32)

        decoder = as_float_tensor(sae.W_dec)
        if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):  # it then decodes by unit rows
            decoder = torch.nn.functional.normalize(decoder, dim=-1)
        return cls(
            name=name or ("TC" if is_transcoder else "SAE"),
            reads=about.hook_name,
            layer=written_layer(about.hook_name_out or about.hook_name),
            encode=encode,
            d_in=sae.cfg.d_in,
            decoder=decoder,
            digest=digest_of(sae.state_dict().values(), repr(sae.cfg.to_dict())),
            trained_on=None if any_model else about.model_name,
        )

    @classmethod
    def from_tensors(
        cls,
        hook: str,
        encoder: Numbers,
        decoder: Numbers,
        bias: Numbers = 0.0,
        *,
        threshold: Numbers = 0.0,
        top_k: int | None = None,
        writes_to: str | None = None,
        name: str = "SAE",
    ) -> "Features":
        """Features whose activations are `x @ encoder + bias` for the values x at `hook`, wherever that is above the
        `threshold` and among the `top_k`. `encoder` is `[d_in feature]` and `decoder` is `[feature d_model]`.

        A transcoder `writes_to` another hook point. If the SAE first subtracts b_dec, pass `b_enc - b_dec @ encoder`.
        """
        weights, writes, shift, least = map(as_float_tensor, (encoder, decoder, bias, threshold))
        if not (weights.ndim == writes.ndim == 2 and weights.shape[1] == len(writes)):
            raise ValueError(
                f"The encoder is {list(weights.shape)} and the decoder {list(writes.shape)}. They must be "
                "[d_in feature] and [feature d_model]; an nn.Linear's weight needs .T."
            )
        if not {shift.shape, least.shape} <= {(), (len(writes),)}:
            raise ValueError(f"The bias and the threshold must each be one number, or {len(writes)}: one per feature.")
        if top_k is not None:
            check_count("top_k", top_k)

        def encode(values: Float[Tensor, "read d_in"]) -> Float[Tensor, "read feature"]:
            raw = values.to(weights) @ weights + shift
            fires = raw > least
            if top_k is not None:
                fires &= raw >= raw.topk(min(top_k, len(writes))).values[:, -1:]
            return (raw * fires).to(values.device)

        digest = digest_of([weights, writes, shift, least], repr((hook, top_k)))
        return cls(name, hook, written_layer(writes_to or hook), encode, len(weights), writes, digest)

    def __post_init__(self) -> None:
        if self.decoder.ndim != 2 or not self.decoder.isfinite().all():
            raise ValueError("This SAE's decoder is not one finite vector for each feature. Load or train another.")

    def __len__(self) -> int:
        return len(self.decoder)

    def __getitem__(self, feature: int | str) -> Direction:
        if not isinstance(feature, str):
            return self.target(int(feature))
        number = feature.removeprefix(self._prefix)
        if not number.isdecimal():
            raise ValueError(f"{feature!r:.60} is not one of {self}.")
        return self.target(int(number))

    def __iter__(self) -> Iterator[Direction]:
        return map(self.target, range(len(self)))

    def __repr__(self) -> str:
        return f"Features({self._prefix}0 to {len(self) - 1}, read at {self.reads})"

    @property
    def _prefix(self) -> str:
        return f"{layer_label(self.layer)}/{self.name}"

    @property
    def site(self) -> Site:
        layer = residual_layer(self.reads)
        return Site("hook", self.layer, self.reads) if layer is None else Site("resid", layer)

    def ids(self) -> list[str]:
        return [f"{self._prefix}{index}" for index in range(len(self))]

    def target(self, index: int) -> Direction:
        if not 0 <= index < len(self):
            raise ValueError(f"There is no feature {index} among {self}.")
        return Direction(hook_leaving(self.layer), self.decoder[index], f"{self.name}{index}")

    def writes(self) -> Float[Tensor, "feature d_model"]:
        return self.decoder

    def activations(self, values: Float[Tensor, "read d"]) -> Float[Tensor, "read feature"]:
        if values.shape[1] != self.d_in:
            raise ValueError(f"{self} take {self.d_in} numbers, and this model has {values.shape[1]} there. {OTHER}")
        return self.encode(values.float())

    def check_fit(self, engine: Engine) -> None:
        """Refuse a model that these features are not of."""
        sizes, width = engine.sizes, self.decoder.shape[1]
        if width != sizes.d_model:
            raise ValueError(f"{self} have the width {width}, and this model has d_model {sizes.d_model}. {OTHER}")
        if max(self.layer, self.site.layer) >= sizes.n_layers:
            raise ValueError(f"{self} are outside this model, which has layers 0-{sizes.n_layers - 1}. {OTHER}")
        if self.trained_on and not engine.is_named(self.trained_on):
            raise ValueError(
                f"{self} were trained on {self.trained_on}, and this model is {engine.model.cfg.model_name}. {OTHER} "
                f"For a copy or fine-tune of it, {worded('pass any_model=True to from_sae', 'add --any-model')}."
            )
        if self.site.kind == "hook" and not engine.has_hook(self.reads):
            raise ValueError(f"This model has no hook point {self.reads}. {OTHER}")
        if self.reads.endswith("hook_mlp_in") and not engine.model.cfg.use_hook_mlp_in:
            raise ValueError(f"TransformerLens leaves {self.reads} off. Call model.set_use_hook_mlp_in(True) first.")


def _load(folder: Path) -> SaeLensModel:
    if not (folder / "cfg.json").is_file():
        raise ValueError(f"{folder} is no folder that SAELens saved: it has no cfg.json. Use sae.save_model(folder).")
    try:
        from sae_lens import SAE
    except ImportError:
        raise ImportError("An SAE's folder needs SAELens, which is in the extra `sae`: pip install sae-lens") from None
    try:
        return SAE.load_from_disk(folder)
    except (KeyError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
        raise ValueError(f"SAELens cannot load {folder}: {error}. Copy or save it again.") from error
