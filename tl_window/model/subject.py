"""A calibrated model: the unit in which its doses are measured."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tl_window.behaviors.behavior import Behavior
from tl_window.core.checks import check_count, whole_numbers
from tl_window.core.criteria import Criteria
from tl_window.core.directions import Direction
from tl_window.core.doses import Dose, Mode, Pin, mode_of, steps_of
from tl_window.core.geometry import visible
from tl_window.core.hook_names import EMBEDDING
from tl_window.core.prompts import Prompt, Prompts, as_prompts
from tl_window.core.replies import Tokens
from tl_window.core.settings import CalibrationSettings, Settings
from tl_window.core.targets import Neuron, Target, TargetLike, Targets, as_target, as_targets
from tl_window.engine import Edit, Engine, Row, Site

if TYPE_CHECKING:
    from tl_window.measure.sweeps import Sweep

LIBRARIES = ("tl-window", "transformer-lens", "transformers", "torch")
Layers = int | Iterable[int] | None


@dataclass(repr=False, eq=False)
class Subject:
    """A model with its residual norms measured and frozen. `tw.calibrate` makes one.

    `norms` is the median ‖r‖ leaving each layer, and `participation_ratios` the median number of dimensions
    that carry it. `post_norm` says that a neuron's activation does not add its write one for one.
    After Ctrl-C or an error, `interrupted` is a sweep of the replies that were finished.
    """

    how_to_get: ClassVar[str] = "Make one with tw.calibrate(model)."

    engine: Engine
    criteria: Criteria
    norms: Float[Tensor, "layer"]
    participation_ratios: Float[Tensor, "layer"]
    embedding_norm: float
    # The mean of r/‖r‖, which gives any write's baseline cosine. The last row is the embedding's.
    mean_direction: Float[Tensor, "layer_and_embedding d_model"]
    generic: list[Row]  # the calibration prompts, with the model's own replies
    post_norm: bool = False

    def __post_init__(self) -> None:
        self.interrupted: Sweep | None = None

    @property
    def model(self) -> Any:
        """The TransformerLens model, as it was given."""
        return self.engine.model

    @property
    def n_layers(self) -> int:
        return self.engine.sizes.n_layers

    @property
    def route(self) -> str:
        """Whether the next call takes the fast route, and if not, why."""
        return self.engine.route

    def target(self, target: TargetLike) -> Target:
        """A target, checked against this model."""
        target = as_target(target)
        sizes = self.engine.sizes
        if isinstance(target, Neuron):
            self._check_neuron(target)
        elif target.layer >= sizes.n_layers or target.width != sizes.d_model:
            raise ValueError(
                f"{target}, of width {target.width}, does not fit this model: it has layers "
                f"0-{sizes.n_layers - 1} and d_model {sizes.d_model}."
            )
        return target

    def _check_neuron(self, neuron: Neuron) -> None:
        sizes, layer = self.engine.sizes, neuron.layer
        outside = f"{neuron} is outside this model: it has layers 0-{sizes.n_layers - 1}"
        if not 0 <= layer < sizes.n_layers:
            raise ValueError(f"{outside} and neurons 0-{self.engine.width(*self._first_mlp()) - 1}.")
        experts = sizes.experts(layer)
        if neuron.expert not in experts:
            self.engine.check_neurons(layer)
            example = Neuron(layer, neuron.index, experts[0])
            has = "is dense" if experts[0] is None else f"is a mixture of experts, numbered 0-{experts[-1]}"
            raise ValueError(f"{neuron} is outside this model: layer {layer} {has}. Name a neuron such as {example}.")
        width = self.engine.width(layer, neuron.expert)
        if not 0 <= neuron.index < width:
            raise ValueError(
                f"{outside} and neurons 0-{width - 1}{'' if neuron.expert is None else ' in that expert'}."
            )

    def _first_mlp(self) -> tuple[int, int | None]:
        layer = self.layers()[0]
        return layer, self.engine.sizes.experts(layer)[0]

    def targets(self, targets: Targets) -> list[Target]:
        """One target or many, each checked and with a budget."""
        found = as_targets(targets)
        for target in found:
            self.budget(target)
        return found

    def layers(self, layers: Layers = None) -> list[int]:
        """A band of layers, checked to have neurons; by default every layer that has."""
        if layers is None:
            with_neurons = [layer for layer, width in enumerate(self.engine.sizes.widths) if width]
            layers = with_neurons or [0]  # with none, layer 0 gives the error that says why
        band = whole_numbers("layers", layers)
        if not band or band[0] < 0 or band[-1] >= self.n_layers:
            raise ValueError(f"The layers {band} are not a band of this model: it has layers 0-{self.n_layers - 1}.")
        for layer in band:
            self.engine.check_neurons(layer)
        return band

    def norm_at(self, layer: int) -> float:
        """‖r‖ as the residual leaves a layer, or the embedding."""
        return self.embedding_norm if layer == EMBEDDING else float(self.norms[layer])

    def writes(self, target: TargetLike) -> dict[int, Float[Tensor, "d_model"]]:
        """What a unit of raw dose adds to the residual leaving each of the target's layers, in fp32 on the CPU."""
        target = self.target(target)
        if isinstance(target, Direction):
            return target.vectors
        return {target.layer: self.engine.write(target).to("cpu", torch.float32, copy=True)}

    def vector(self, target: TargetLike) -> Float[Tensor, "d_model"]:
        """The target's write v, in fp32 on the CPU.

        Writes at several layers count as one at the last: their sum, each grown as the residual grows on the way there.
        """
        writes = self.writes(target)
        last = max(writes)
        if len(writes) == 1:
            return writes[last]
        return torch.stack([own * self.norm_at(last) / self.norm_at(layer) for layer, own in writes.items()]).sum(0)

    def visible(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        """A residual or write as this model's later layers see it: centred if they use LayerNorm."""
        return visible(x, self.engine.sizes.centred)

    def budget(self, target: TargetLike) -> float:
        """B = ‖r‖/‖v‖: the raw dose at which the write is as long as the residual it joins."""
        target = self.target(target)
        vector = self.vector(target)
        length = float(self.visible(vector).norm())
        if not length > 1e-6 * float(vector.norm()):
            raise ValueError(f"{target} writes nothing that later layers can see, so it has no budget. Choose another.")
        return self.norm_at(target.layer) / length

    def budgets(self, layer: int, writes: Float[Tensor, "write d_model"]) -> Float[Tensor, "write"]:
        """B for many writes to one layer; NaN for one that writes nothing."""
        budgets = self.norm_at(layer) / self.visible(writes).norm(dim=-1).cpu()
        return budgets.where(budgets.isfinite(), torch.nan)

    def baseline_cosine(self, target: TargetLike) -> float:
        """c₀: the mean cosine between the undosed residual and the write, on the calibration replies."""
        write = self.visible(self.vector(target))
        return float(self.mean_direction[self.target(target).layer] @ write / write.norm())

    def random_neurons(self, n: int, seed: int, avoid: Iterable[Target] = ()) -> list[Neuron]:
        """`n` random neurons, spread evenly over the depth of the model."""
        check_count("n", n)
        layers = self.layers()
        rng = random.Random(seed)
        taken = set(avoid)
        found = []
        for i in range(n):
            layer = layers[int((i + rng.random()) / n * len(layers))]
            experts = self.engine.sizes.experts(layer)
            expert = rng.choice(experts) if len(experts) > 1 else experts[0]
            writing = self.budgets(layer, self.engine.writes(layer, expert)).isfinite().nonzero()[:, 0].tolist()
            if free := [neuron for index in writing if (neuron := Neuron(layer, index, expert)) not in taken]:
                found.append(rng.choice(free))
                taken.add(found[-1])
        return found

    def tokens(
        self, prompts: Prompts, padding_side: Literal["left", "right"] | None = None
    ) -> Int[Tensor, "prompt position"]:
        """The ids that a sweep would use. Prompts of unequal length need a `padding_side`: `"right"` for a forward
        pass, or `"left"` for `model.generate`, which must be told the same."""
        ids = [torch.tensor(ids) for ids in self.encode(as_prompts(prompts))]
        if padding_side is None and len(set(map(len, ids))) > 1:
            raise ValueError(
                "These prompts differ in length, and padding on the wrong side gives wrong text. Pass "
                'padding_side="right" for a forward pass, or padding_side="left" both here and to model.generate.'
            )
        pad = self.engine.tokenizer.pad_token
        padded = pad_sequence(ids, batch_first=True, padding_value=pad, padding_side=padding_side or "right")
        return padded.to(self.engine.device)

    def encode(self, prompts: Sequence[Prompt], room: int = 0, system: str | None = None) -> list[Tokens]:
        """Each prompt's ids, checked to leave `room` tokens of the context for its reply."""
        distinct = {repr(prompt): prompt for prompt in prompts}
        ids = {key: self.engine.tokenizer.prompt(prompt, room, system) for key, prompt in distinct.items()}
        return [ids[repr(prompt)] for prompt in prompts]

    def question_step(self, prompt: Tokens) -> int:
        """The step, 0 or below, at which a prompt leaves the opening that its template gives to every prompt."""
        by_position = zip(prompt[:-1], *(row.prompt for row in self.generic), strict=False)
        template = list(takewhile(lambda tokens: len(set(tokens)) == 1, by_position))
        return len(template) - len(prompt) + 1

    def raw_amount(self, dose: Dose | Pin) -> float:
        """t = g·B, or a pin's value."""
        return dose.value if isinstance(dose, Pin) else dose.g * self.budget(dose.target)

    def edits(self, doses: Iterable[Dose | Pin], prompt: Tokens = ()) -> tuple[Edit, ...]:
        """Doses in the engine's raw units, without those that do nothing, so that their rows can share work.

        Only a dose that names positions needs its `prompt`.
        """
        edits = []
        for dose in doses:
            target, mode, amount = self.target(dose.target), mode_of(dose), self.raw_amount(dose)
            if mode != "inject" and isinstance(target, Neuron):
                whole = [Edit(Site("mlp", target.layer), self.engine.sizes.column(target), amount, pin=mode == "pin")]
            else:
                whole = [Edit(Site("resid", layer), target, amount, v) for layer, v in self.writes(target).items()]
            if amount or mode == "pin":
                stretches = steps_of(dose, len(prompt))
                edits += [replace(edit, start=start, stop=stop) for edit in whole for start, stop in stretches]
        return tuple(edits)

    def mode_for(self, target: Target) -> Mode:
        """How to dose a target when nobody says: under a post-MLP norm, a neuron must act through its activation."""
        return "neuron" if self.post_norm and isinstance(target, Neuron) else "inject"

    def dose(self, target: Target, g: float, start: int | None = None, stop: int | None = None) -> Dose:
        """A dose of `g` budgets, in the mode that suits this model."""
        return Dose(target, g, self.mode_for(target), start, stop)

    def settings(self, call: str, behavior: Behavior | None = None, **details: object) -> Settings:
        """What the result of a `call` keeps of how it was made."""
        model, engine = self.engine.describe()
        return Settings(
            model,
            engine,
            CalibrationSettings(self.norms.tolist(), self.participation_ratios.tolist(), self.post_norm),
            self.criteria,
            versions={name: version(name) for name in LIBRARIES},
            behavior_if_any=None if behavior is None else behavior.describe(),
        ).for_call(call, **details)

    def to_frame(self) -> pd.DataFrame:
        """The calibration, a row per layer."""
        columns = {"norm": self.norms.numpy(), "participation_ratio": self.participation_ratios.numpy()}
        return pd.DataFrame({"layer": range(self.n_layers), **columns})

    def __repr__(self) -> str:
        facts = [
            f"{self.n_layers} layers",
            f"‖r‖ {self.norms.min():.3g} to {self.norms.max():.3g}",
            f"median participation ratio {self.participation_ratios.quantile(0.5):.1f}",
        ]
        if self.post_norm:
            facts.append("post-norm")
        return f"Subject({self.model.cfg.model_name}: {', '.join(facts)}, route: {self.route})"
