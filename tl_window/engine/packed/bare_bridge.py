"""A bridge's bare model: the plain transformers model, built empty and given the bridge's own tensors."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.cpu.kernels import Kernel
from tl_window.engine.cpu.linear import SharedLinear
from tl_window.engine.cpu.mlp import MLP
from tl_window.engine.experts import ExpertsForward, is_expert_stack
from tl_window.engine.neurons import is_adapter, is_plain_linear, unwrapped
from tl_window.engine.packed.attention import Scoring
from tl_window.engine.packed.hooks import HookPlace
from tl_window.engine.taps import NeuronModules

ATTENTION = "tl_window"
INNER_HOOKS = ("attn.hook_v", "attn.hook_z", "hook_attn_out", "mlp.hook_post", "hook_mlp_out")


def _attention(
    module: nn.Module,
    query: Float[Tensor, "1 head node d_head"],
    key: Float[Tensor, "1 kv_head node d_head"],
    value: Float[Tensor, "1 kv_head node d_head"],
    attention_mask: None,
    *,
    attend: Callable[..., Tensor],
    scaling: float,
    **options: Any,
) -> tuple[Float[Tensor, "1 node head d_head"], None]:
    """The attention function that the bare model's config names, by transformers' `AttentionInterface`."""
    window = options.get("sliding_window", getattr(module.config, "sliding_window", None))
    q, k, v = (rearrange(x, "1 head node d -> node head d") for x in (query, key, value))
    return attend(q, k, v, Scoring(scaling, window, options.get("softcap"), options.get("s_aux")))[None], None


class _BlockCall(NamedTuple):
    """What the model passes to one of its blocks."""

    resid: Tensor
    args: tuple[object, ...]
    kwargs: dict[str, Any]


class _StandIn(nn.Module):
    """Takes a block's place, to note what the model would pass it. The model then only embeds and unembeds."""

    def __init__(self) -> None:
        super().__init__()
        self.call: _BlockCall | None = None
        self.output: Tensor | None = None  # what it gives next, in place of its input

    def forward(self, resid: Tensor, *args: object, **kwargs: object) -> Tensor:
        self.call = _BlockCall(resid, args, kwargs)
        output, self.output = self.output, None
        return resid if output is None else output

    def take_call(self) -> _BlockCall:
        call, self.call = self.call, None
        assert call is not None
        return call


def _is_llamas_mlp(module: nn.Module) -> bool:
    """Most families copy Llama's code word for word. A module that only resembles it keeps its own."""
    from transformers.models.llama.modeling_llama import LlamaMLP

    own, llama = (getattr(kind.forward, "__code__", None) for kind in (type(module), LlamaMLP))
    return all(getattr(own, name, None) == getattr(llama, name) for name in ("co_code", "co_names", "co_consts"))


class BareBridge:
    """It holds no weights of its own, and none of the bridge's hook points or eager attention."""

    def __init__(self, adapter: ModelAdapter, kernel: Kernel) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(ATTENTION, _attention)
        source: Any = adapter.wrapped
        config = copy.deepcopy(source.config)
        kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
        if kinds - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"it has {' and '.join(sorted(kinds))} layers")
        if not source._can_set_attn_implementation():
            raise NotImplementedError("its attention does not go through transformers' attention interface")
        config._attn_implementation = ATTENTION
        config._output_attentions = False
        config.use_cache = False
        with torch.device("meta"):
            self._model = type(source)(config).eval()
        self.kernel = kernel
        self._bare_of: dict[nn.Module, nn.Module] = {}
        self.shared: set[int] = set()
        self._adopt(self._model, source)

        blocks = adapter.model.blocks
        self._blocks = [self._bare_of[unwrapped(block)] for block in blocks]
        if any(own.width and own.modules == NeuronModules() for own in adapter.neurons):
            raise NotImplementedError("the down-projection of one of its MLPs cannot be found")
        self.neurons = [
            NeuronModules(*(None if module is None else self._bare_of[module] for module in own.modules))
            for own in adapter.neurons
        ]
        self._stand_ins = [_StandIn() for _ in blocks]
        stack = next(m for m in self._model.modules() if isinstance(m, nn.ModuleList) and m[0] is self._blocks[0])
        for layer, stand_in in enumerate(self._stand_ins):
            stack[layer] = stand_in
        self.head = self._take_head(adapter) if adapter.device.type == "cpu" else None
        self.linears = [own for block in self._blocks for own in block.modules() if isinstance(own, SharedLinear)]
        if self.head is not None:
            self.linears.append(self.head)
        self.hook_places = list(self._find_hook_places(adapter.model))

    def _find_hook_places(self, bridge: Any) -> Iterator[HookPlace]:
        """A bridge's component calls `hook_in` and `hook_out` around the module that it wraps."""
        points = bridge.hook_dict
        for layer, block in enumerate(bridge.blocks):
            inner = {points.get(f"blocks.{layer}.{name}") for name in INNER_HOOKS} - {None}
            yield HookPlace(block.hook_in, layer)
            for component in block.modules():
                for side in ("hook_in", "hook_out"):
                    point = component._modules.get(side)
                    if point in inner and unwrapped(component) in self._bare_of:
                        yield HookPlace(point, layer, self._bare_of[unwrapped(component)], on_input=side == "hook_in")
            yield HookPlace(block.hook_out, layer + 1)

    @torch.no_grad()
    def _take_head(self, adapter: ModelAdapter) -> SharedLinear | None:
        """Take the last product out of the model, unless the model goes on to cap, scale or mask its logits."""
        head = self._model.get_output_embeddings()
        made = []
        with head.register_forward_hook(lambda _, __, logits: made.append((logits, logits.clone()))):
            final = self.unembed(torch.linspace(-1, 1, adapter.sizes.d_model, dtype=adapter.dtype)[None])
        ((logits, untouched),) = made
        if not (final.is_set_to(logits[0]) and torch.equal(logits, untouched) and head.weight.is_contiguous()):
            return None
        taken = SharedLinear(head.weight, head.bias, self.kernel)
        head.forward = lambda hidden: hidden
        return taken

    def _adopt(self, bare: Any, source: Any) -> nn.Module:
        """Give an empty module the tensors of its counterpart, and its linear layers our kernel."""
        source = unwrapped(source)
        is_linear = type(bare).__name__ in ("Linear", "Conv1D")
        if is_adapter(source) or (is_linear and not is_plain_linear(source)):
            raise NotImplementedError("it has an unmerged adapter or quantised weights")
        if is_linear:
            weight = source.weight if isinstance(bare, nn.Linear) else source.weight.T
            bare = SharedLinear(weight, source.bias, self.kernel)
        for store in (bare._parameters, bare._buffers):
            store.update({name: getattr(source, name).detach() for name, old in store.items() if old is not None})
        for name, child in bare._modules.items():
            bare._modules[name] = self._adopt(child, getattr(source, name))
        if _is_llamas_mlp(bare):
            bare = MLP(bare.act_fn, bare.gate_proj, bare.up_proj, bare.down_proj)
        if is_expert_stack(bare) and bare.down_proj.is_cpu:  # a GPU does better with transformers' grouped product
            bare.forward = ExpertsForward(bare, self.kernel)
        self.shared |= {weight.data_ptr() for weight in source.parameters(recurse=False)}
        self._bare_of[source] = bare
        return bare

    def embed(
        self, tokens: Int[Tensor, "node"], positions: Int[Tensor, "node"]
    ) -> tuple[Float[Tensor, "node d_model"], list[_BlockCall]]:
        self._model.base_model(input_ids=tokens[None], position_ids=positions[None])
        calls = [stand_in.take_call() for stand_in in self._stand_ins]
        return calls[0].resid[0], calls

    def block(
        self,
        layer: int,
        resid: Float[Tensor, "node d_model"],
        context: list[_BlockCall],
        origin: Int[Tensor, "node"],
        attend: Callable[..., Tensor],
    ) -> Float[Tensor, "node d_model"]:
        _, args, kwargs = context[layer]
        kwargs = kwargs | {"position_ids": kwargs["position_ids"].index_select(1, origin), "attend": attend}
        if kwargs.get("position_embeddings") is not None:
            kwargs["position_embeddings"] = tuple(x.index_select(1, origin) for x in kwargs["position_embeddings"])
        return self._blocks[layer](resid[None], *args, **kwargs)[0]

    def unembed(self, resid: Float[Tensor, "node d_model"]) -> Float[Tensor, "node d"]:
        self._stand_ins[-1].output = resid[None]
        zeros = torch.zeros(1, len(resid), dtype=torch.long, device=resid.device)
        return self._model(input_ids=zeros, position_ids=zeros).logits[0]
