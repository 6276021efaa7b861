"""A calibrated model: the unit in which its doses are measured."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tl_window.behaviors.behavior import Behavior
from tl_window.core.checks import check_count
from tl_window.core.criteria import Criteria
from tl_window.core.doses import Direction, Dose, Neuron, Pin, Target, as_target, as_targets
from tl_window.core.geometry import visible
from tl_window.core.prompts import Prompt, as_prompts, with_system
from tl_window.engine.rows import Row, Site, Write
from tl_window.engine.runner import Engine

LIBRARIES = ("tl-window", "transformer-lens", "transformers", "torch")


@dataclass(repr=False, eq=False)
class Subject:
    """A model with its residual norms measured and frozen. `tw.calibrate` makes one.

    `norms` is the median ‖r‖ leaving each layer, and `participation_ratios` the median number of dimensions
    that carry it. `post_norm` says that a neuron's activation does not add its write one for one.
    After Ctrl-C or an error, `interrupted` is a sweep of the replies that were finished.
    """

    engine: Engine
    criteria: Criteria
    norms: Float[Tensor, "layer"]
    participation_ratios: Float[Tensor, "layer"]
    mean_direction: Float[Tensor, "layer d_model"]  # the mean of r/‖r‖, which gives any write's baseline cosine
    generic: list[Row]  # the calibration prompts, with the model's own replies
    post_norm: bool = False
    interrupted: Any = None

    @property
    def model(self) -> Any:
        """The TransformerLens model, as it was given."""
        return self.engine.lens.model

    @property
    def n_layers(self) -> int:
        return self.engine.lens.n_layers

    def target(self, target: object) -> Target:
        """A target, checked against this model."""
        target, lens = as_target(target), self.engine.lens
        inside = 0 <= target.layer < lens.n_layers
        if isinstance(target, Neuron):
            width = len(lens.writes(target.layer)) if inside else max(lens.widths)
            if not (inside and 0 <= target.index < width):
                raise ValueError(
                    f"{target} is outside this model: it has layers 0-{lens.n_layers - 1} and neurons 0-{width - 1}."
                )
        elif not inside or len(target.vector) != lens.d_model:
            raise ValueError(
                f"{target}, of width {len(target.vector)}, does not fit this model: it has layers "
                f"0-{lens.n_layers - 1} and d_model {lens.d_model}."
            )
        return target

    def targets(self, targets: object) -> list[Target]:
        """One target or many, each checked and with a budget."""
        found = as_targets(targets)
        for target in found:
            self.budget(target)
        return found

    def layers(self, layers: int | Iterable[int] | None) -> list[int]:
        """A band of layers, checked; by default every layer that has neurons."""
        widths = self.engine.lens.widths
        if layers is None:
            layers = [layer for layer, width in enumerate(widths) if width] or [0]
        band = sorted({int(layer) for layer in layers}) if isinstance(layers, Iterable) else [layers]
        if not band or band[0] < 0 or band[-1] >= self.n_layers:
            raise ValueError(f"The layers {band} are not a band of this model: it has layers 0-{self.n_layers - 1}.")
        for layer in band:
            self.engine.lens.writes(layer)
        return band

    def vector(self, target: object) -> Float[Tensor, "d_model"]:
        """The target's write v, in fp32 on the CPU."""
        target = self.target(target)
        if isinstance(target, Direction):
            return target.vector
        return self.engine.lens.writes(target.layer)[target.index].to("cpu", torch.float32, copy=True)

    def visible(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        """A residual or write as this model's later layers see it: centred if they use LayerNorm."""
        return visible(x, self.engine.lens.centred)

    def budget(self, target: object) -> float:
        """B = ‖r‖/‖v‖: the raw dose at which the write is as long as the residual it joins."""
        target = self.target(target)
        vector = self.vector(target)
        length = float(self.visible(vector).norm())
        if not length > 1e-6 * float(vector.norm()):
            raise ValueError(f"{target} writes nothing that later layers can see, so it has no budget. Choose another.")
        return float(self.norms[target.layer]) / length

    def budgets(self, layer: int) -> Float[Tensor, "d_mlp"]:
        """B for every neuron of a layer."""
        return self.norms[layer] / self.visible(self.engine.lens.writes(layer)).norm(dim=-1).cpu()

    def matched_neurons(self, target: object, n: int, avoid: Iterable[Target] = ()) -> list[Neuron]:
        """`n` random neurons of the target's layer, drawn from the twentieth whose budgets are nearest its own."""
        check_count("n", n)
        target = self.target(target)
        budgets, taken = self.budgets(target.layer), {target, *avoid}
        distance = (budgets / self.budget(target)).log().abs()
        nearest = [Neuron(target.layer, i) for i in distance.argsort().tolist()[: int(budgets.isfinite().sum())]]
        nearest = [neuron for neuron in nearest if neuron not in taken][: max(n, len(budgets) // 20)]
        return random.Random(f"{self.criteria.seed} {target}").sample(nearest, min(n, len(nearest)))

    def random_neurons(self, n: int, seed: int, avoid: Iterable[Target] = ()) -> list[Neuron]:
        """`n` random neurons, spread evenly over the depth of the model."""
        check_count("n", n)
        layers, taken, rng, found = self.layers(None), set(avoid), random.Random(seed), []
        for i in range(n):
            layer = layers[int((i + rng.random()) / n * len(layers))]
            free = [j for j in self.budgets(layer).isfinite().nonzero()[:, 0].tolist() if Neuron(layer, j) not in taken]
            found += [Neuron(layer, rng.choice(free))] if free else []
            taken.update(found[-1:])
        return found

    def baseline_cosine(self, target: object) -> float:
        """c₀: the mean cosine between the undosed residual and the write, on the calibration replies."""
        write = self.visible(self.vector(target))
        return float(self.mean_direction[self.target(target).layer] @ write / write.norm())

    def tokens(self, prompts: object, padding_side: str = "right") -> Int[Tensor, "prompt position"]:
        """The ids that a sweep would use. Uneven prompts are padded on the right, as `model.to_tokens` does it;
        for `model.generate`, pass `padding_side="left"` both here and there."""
        tokenizer = self.engine.codec.tokenizer
        pad = next(t for t in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if t is not None)
        ids = [torch.tensor(ids) for ids in self.encode(as_prompts(prompts))]
        return pad_sequence(ids, True, pad, padding_side).to(self.engine.lens.device)

    def encode(self, prompts: Sequence[Prompt], room: int = 0, system: str | None = None) -> list[tuple[int, ...]]:
        """Each prompt's ids, checked to leave `room` tokens of the context for its reply."""
        return [self.engine.codec.prompt(with_system(prompt, system), room) for prompt in prompts]

    def write(self, dose: Dose | Pin) -> Write:
        """A dose as the raw edit that the engine makes."""
        target = self.target(dose.target)
        mode, amount = ("pin", dose.value) if isinstance(dose, Pin) else (dose.mode, dose.g * self.budget(target))
        if mode != "inject" and isinstance(target, Neuron):
            return Write(
                Site("mlp", target.layer), target.index, float(amount), None, mode == "pin", dose.start, dose.stop
            )
        return Write(
            Site("resid", target.layer), target, float(amount), self.vector(target), False, dose.start, dose.stop
        )

    def writes(self, doses: Iterable[Dose | Pin]) -> tuple[Write, ...]:
        """Several doses as edits, without those that do nothing, so that their rows can share work."""
        return tuple(write for write in map(self.write, doses) if write.amount or write.pin)

    def mode_for(self, target: Target) -> str:
        """How to dose a target when nobody says: under a post-MLP norm, a neuron must act through its activation."""
        return "neuron" if self.post_norm and isinstance(target, Neuron) else "inject"

    def settings(self, behavior: Behavior | None = None, **more: Any) -> dict[str, Any]:
        """What a result keeps of how it was made."""
        router = self.engine.router
        return {
            "model": self.engine.lens.describe() | {"n_layers": self.n_layers, "chat": self.engine.codec.chat},
            "calibration": {
                "norms": self.norms.tolist(),
                "participation_ratios": self.participation_ratios.tolist(),
                "post_norm": self.post_norm,
            },
            "criteria": asdict(self.criteria),
            "engine": {"route": self.route, "kernel": router.kernel, "device": str(self.engine.lens.device)},
            "versions": {name: version(name) for name in LIBRARIES},
            **({"behavior": behavior.describe()} if behavior else {}),
            **more,
        }

    @property
    def route(self) -> str:
        """Whether the next call takes the fast route, and if not, why."""
        reason = self.engine.router.why_padded()
        return "fast" if reason is None else f"own hooks, because {reason}"

    def to_frame(self) -> pd.DataFrame:
        """The calibration, a row per layer."""
        columns = {"norm": self.norms.numpy(), "participation_ratio": self.participation_ratios.numpy()}
        return pd.DataFrame({"layer": range(self.n_layers), **columns})

    def __repr__(self) -> str:
        return (
            f"Subject({self.model.cfg.model_name}: {self.n_layers} layers, ‖r‖ {self.norms.min():.3g} to "
            f"{self.norms.max():.3g}, median participation ratio {self.participation_ratios.median():.1f}, "
            f"{'post-norm, ' * self.post_norm}route: {self.route})"
        )
