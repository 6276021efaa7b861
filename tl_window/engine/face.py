"""What the engine does for the rest of the package: generate, teacher-force and differentiate."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.batching import grouped
from tl_window.core.replies import Reply, StopReason, Tokens
from tl_window.core.sampling import GREEDY, Sampling
from tl_window.core.settings import EngineSettings, ModelSettings
from tl_window.core.targets import Neuron
from tl_window.engine import checkpoints, fingerprints
from tl_window.engine.adapter import ModelAdapter, Sizes
from tl_window.engine.apart import prefill_apart
from tl_window.engine.batching import Batcher, Groups
from tl_window.engine.decoding import Rollout, decode
from tl_window.engine.derivatives import Derivatives, Pushes, Write
from tl_window.engine.memory import available, free_on_host, sampling_bytes
from tl_window.engine.precision import widened
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.relevance import RelevanceRules
from tl_window.engine.routes import FastRoute, Route
from tl_window.engine.routing import Router
from tl_window.engine.rows import Edit, Row, Site
from tl_window.engine.text import Tokenizer

T = TypeVar("T")
PassKind = Literal["forward", "backward", "rollout"]

CHECK_TEXT = "A dose of one neuron turns it, as 1 + 2 = 3."
KEPT_SHARE = 1 / 8  # of the memory limit, for residuals that outlive their batch
COMPACT_SHARE = 1 / 4  # and for compact copies of the weights


@dataclass(frozen=True)
class ForcedBatch:
    """The `part` of a call's groups that fits in memory, and its `rows`."""

    part: slice
    rows: Sequence[Row]
    _route: Route

    def run(self, watch: Watch | None = None) -> Readout:
        """One teacher-forced pass over the rows, which keeps what `watch` asks for."""
        parts = grouped(range(len(self.rows)), lambda i: self._route.company(self.rows[i], horizon=0))
        if len(parts) > 1:
            return prefill_apart(self.rows, list(parts.values()), self._prefill, watch or {})
        return self._prefill(self.rows, watch or {})

    def _prefill(self, rows: Sequence[Row], watch: Watch) -> Readout:
        return self._route.open(rows, horizon=0).prefill(watch)


class Engine:
    """Runs rows through one model, in batches that fit in memory. Threads take turns on the model.

    `memory` is the most bytes that a call may take, and `batch_rows` the most rows in a batch. `passes` counts the
    rows that have run.
    """

    def __init__(self, model: Any, *, chat: bool | None, memory: float | None, fast: bool, cache: bool) -> None:
        self._adapter = ModelAdapter(model)
        self.model = model
        self.sizes: Sizes = self._adapter.sizes
        self.tokenizer = Tokenizer(self._adapter, chat)
        self._check_tokens = self.tokenizer.encode(CHECK_TEXT)[:10]
        self._router = Router(self._adapter, self._check_tokens, fast, cache)
        self.memory = memory
        self.batch_rows = 640 if self.device.type == "cpu" else 4096
        self.passes: Counter[PassKind] = Counter()

    @property
    def device(self) -> torch.device:
        return self._adapter.device

    @property
    def dtype(self) -> torch.dtype:
        return self._adapter.dtype

    @property
    def route(self) -> str:
        """Whether the next call takes the fast route, and if not, why."""
        return self._router.choose().description

    def writes(self, layer: int, expert: int | None = None) -> Float[Tensor, "neuron d_model"]:
        """Every neuron's write vector v in a dense layer, or in one expert. It may share the model's storage."""
        return self._adapter.neurons[layer].writes(expert, slice(None))

    def write(self, neuron: Neuron) -> Float[Tensor, "d_model"]:
        """One of them."""
        return self._adapter.neurons[neuron.layer].writes(neuron.expert, neuron.index)

    def width(self, layer: int, expert: int | None = None) -> int:
        """How many neurons a dense layer or an expert has. If none can be dosed, the error says why."""
        return len(self._adapter.neurons[layer].down_projection(expert))

    def check_neurons(self, layer: int) -> None:
        """Refuse, with the reason, a layer that has no neuron that can be dosed."""
        self._adapter.neurons[layer].down_projection(self.sizes.experts(layer)[0])

    @property
    def readable_layers(self) -> list[int]:
        """The layers that have neurons whose writes can be read."""
        return [layer for layer, neurons in enumerate(self._adapter.neurons) if neurons.is_readable]

    def hook_name(self, site: Site) -> str:
        """The TransformerLens hook point at which a site is dosed and read."""
        return self._adapter.hook_name(site)

    def has_hook(self, name: str) -> bool:
        return name in self.model.hook_dict

    def is_named(self, name: str) -> bool:
        """Whether a name, such as the one in an SAE's config, is this model's."""
        return self._adapter.is_named(name)

    def without_weight(self, layer: int, neuron: int, dimension: int) -> AbstractContextManager[None]:
        """Inside, the model runs as if one entry of a down-projection were zero."""
        return self._adapter.without_weight(layer, neuron, dimension)

    @property
    def source(self) -> str:
        """The name or folder that the model was loaded from; empty if that is not known."""
        return checkpoints.source_of(self._adapter)

    @property
    def family(self) -> str:
        """The model's type in transformers, such as `llama`; for a `HookedTransformer`, its class there."""
        config = getattr(self._adapter.wrapped, "config", None)
        return str(self.model.cfg.original_architecture if config is None else config.model_type)

    def save_steered(self, edits: Sequence[Edit], folder: Path) -> None:
        """Write a plain transformers checkpoint that acts as the model does under some edits at every token."""
        with self._adapter.lock:
            checkpoints.save_steered(self._adapter, self.tokenizer, edits, self._check_tokens, folder)

    def describe(self) -> tuple[ModelSettings, EngineSettings]:
        """What a result keeps of the model, and of where it ran."""
        with self._adapter.lock:
            model = fingerprints.describe(self._adapter, self.tokenizer)
            return model, EngineSettings(self.route, self._router.kernel, str(self.device))

    def fingerprint(self, prompts: Sequence[Tokens], horizon: int) -> fingerprints.Fingerprint:
        """What must be the same for the model's replies to be: its weights, and how it acts on these prompts."""
        with self._adapter.lock, torch.no_grad():
            hooks = None
            if self._adapter.user_hooks():
                route = self._router.reproducible(max(map(len, prompts)) + horizon)
                rows = fingerprints.rows_for_hooks(self._adapter, prompts)
                digests = partial(fingerprints.activation_digests, self._adapter, horizon)
                hooks = self._batcher().for_each_row(rows, digests, route, "checking the hooks", horizon)
            return fingerprints.take(self._adapter, self.tokenizer, self._check_tokens, hooks)

    def generate(
        self,
        rows: Sequence[Row],
        horizon: int,
        sampling: Sampling = GREEDY,
        *,
        loop_length: int = 0,
        keep_undosed: bool = False,
    ) -> list[Reply]:
        """Each row's reply of up to `horizon` tokens, its forced opening included.

        A reply is cut short once its last `loop_length` tokens are one loop, unless that is 0. `keep_undosed` asks for
        the residuals that an undosed pass over the replies could start from, if they take little memory.
        """
        with self._adapter.lock, torch.no_grad():
            route = self._router.choose(_longest([rows]) + horizon)
            is_unhooked = isinstance(route, FastRoute) and not route.hooks
            rollout = Rollout(horizon, sampling, loop_length, keep_undosed and is_unhooked)
            generate = partial(self._roll_out, route, rollout)
            with self._with_compact_weights(route):
                if isinstance(route, FastRoute) and is_unhooked and sampling.is_greedy and self.device.type == "cpu":
                    options = rollout, self.tokenizer.end_tokens
                    replies = route.undosed.replies(rows, generate, options, partial(route.digests, self.model))
                else:
                    replies = generate(rows)
            self.passes["rollout"] += len(rows)
        return replies

    def _roll_out(self, route: Route, rollout: Rollout, rows: Sequence[Row]) -> list[Reply]:
        kept_bytes = len(rows) * rollout.horizon * self.sizes.d_model * self.dtype.itemsize
        keep = rollout.keep_undosed and kept_bytes <= KEPT_SHARE * self._memory_limit()
        held = kept_bytes if keep else 0
        if not rollout.sampling.is_greedy:
            held += sampling_bytes(self._adapter, len(rows))

        def in_one_batch(way: Route, batch: Sequence[Row]) -> list[Reply]:
            own = replace(rollout, keep_undosed=keep and way.is_fast)
            return decode(way.open(batch, rollout.horizon), self._adapter, self.tokenizer, batch, own)

        def replies_to(some: Sequence[Row]) -> list[Reply]:
            return self._batcher(held).for_each_row(some, in_one_batch, route, "generating", rollout.horizon)

        replies = replies_to(rows)
        # An overflow can reach other rows through a state they share, so only a row's own run convicts it.
        for i, reply in enumerate(replies):
            if reply.stop == StopReason.NON_FINITE and len(rows) > 1:
                (replies[i],) = replies_to([rows[i]])
        return replies

    def teacher_force(
        self, groups: Groups, read: Callable[[ForcedBatch], T], description: str, sites: Collection[Site] = ()
    ) -> Iterator[T]:
        """What `read` makes of each batch of `groups`. A group's rows always stay together.

        `sites` must name any hook points and neurons that `read` will watch.
        A batch that runs out of memory is halved and read again, so `read` must leave no trace of a failed try.
        """
        route = self._router.choose(_longest(groups), named_hooks=any(site.kind == "hook" for site in sites))
        # A layer's neurons are kept for every token, joined, and then picked from.
        laid_out = [self.sizes.widths[site.layer] for site in sites if site.kind == "mlp"]

        @torch.no_grad()
        def work(way: Route, part: slice) -> T:
            rows = [row for group in groups[part] for row in group]
            result = read(ForcedBatch(part, rows, way))
            self.passes["forward"] += len(rows)
            return result

        return self._batcher().in_batches(groups, work, route, description, watched=3 * max(laid_out, default=0))

    def differentiate(
        self,
        groups: Groups,
        objective: Callable[[ForcedBatch], Float[Tensor, ""]],
        layers: Sequence[int],
        curved: Sequence[Write] = (),
        start: int | None = None,
        relevance: bool = False,
    ) -> Derivatives:
        """The sum of `objective` over batches of `groups`, with its gradient in the residual leaving each of
        `layers`, and its curvature along each write in `curved`. The residual moves from step `start` on.

        It runs in fp32 or wider, whatever the caller has switched off. With `relevance`, the gradient is RelP's.
        """
        route = self._router.choose(_longest(groups))
        widths = set(self.sizes.dense_widths).union(*self.sizes.expert_widths)

        def work(way: Route, part: slice) -> Derivatives:
            with self._recording_gradients():
                pushes = Pushes(self.sizes, self.device, layers, start)
                rows = [replace(row, edits=row.edits + pushes.edits) for group in groups[part] for row in group]
                with RelevanceRules(widths) if relevance else nullcontext():
                    value = objective(ForcedBatch(part, rows, way))
                found = pushes.derivatives(value, curved)
            self.passes["forward"] += len(rows)
            self.passes["backward"] += (1 + len(curved)) * len(rows)
            return found

        total, *others = self._batcher().in_batches(groups, work, route, "differentiating", graphs=4 if curved else 1)
        return sum(others, total)

    @contextmanager
    def _recording_gradients(self) -> Iterator[None]:
        with torch.inference_mode(False), torch.enable_grad(), widened(self.dtype):
            yield

    def _with_compact_weights(self, route: Route) -> AbstractContextManager[None]:
        if not isinstance(route, FastRoute):
            return nullcontext()
        return route.compact.in_use(COMPACT_SHARE * (self.memory or free_on_host() + route.compact.size))

    def _batcher(self, held: int = 0) -> Batcher:
        if self.memory:  # the default limit is a share of what is free, in which the copies have counted already
            held += self._router.compact_bytes
        return Batcher(self._adapter, self._router, self.batch_rows, self._memory_limit(), held)

    def _memory_limit(self) -> float:
        return self.memory or available(self.device)


def _longest(groups: Groups) -> int:
    return max((len(row.prompt) + len(row.opening) for group in groups for row in group), default=0)
