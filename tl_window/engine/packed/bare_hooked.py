"""A `HookedTransformer`'s bare model: shallow copies of its blocks, with our attention and kernel."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.cpu.kernels import Kernel
from tl_window.engine.cpu.linear import SharedLinear
from tl_window.engine.cpu.mlp import MLP
from tl_window.engine.packed.attention import Scoring
from tl_window.engine.packed.hooks import HookPlace
from tl_window.engine.taps import NeuronModules


class _Attention(nn.Module):
    def __init__(self, own: Any, kernel: Kernel) -> None:
        super().__init__()
        self.own = own
        self.kernel = kernel
        self.out = SharedLinear(rearrange(own.W_O, "head d_head d_model -> d_model (head d_head)"), own.b_O, kernel)

    def _project(self, name: str, x: Float[Tensor, "node d_model"]) -> Float[Tensor, "node head d_head"]:
        stored = "_" if hasattr(self.own, f"_W_{name}") else ""  # the plain name repeats grouped heads
        weight, bias = (getattr(self.own, f"{stored}{kind}_{name}").detach() for kind in "Wb")
        flat = SharedLinear(rearrange(weight, "head d_model d -> d_model (head d)").T, bias.flatten(), self.kernel)(x)
        return rearrange(flat, "node (head d) -> node head d", head=len(weight))

    def _rotate(
        self, x: Float[Tensor, "node head d_head"], position: Int[Tensor, "node"]
    ) -> Float[Tensor, "node head d_head"]:
        turned, kept = x.tensor_split([self.own.cfg.rotary_dim], -1)
        cos, sin = self.own.rotary_cos[position, None], self.own.rotary_sin[position, None]
        return torch.cat([turned * cos + self.own.rotate_every_two(turned) * sin, kept], -1)

    def forward(
        self,
        query_input: Float[Tensor, "1 node d_model"],
        *,
        past_kv_cache_entry: tuple[Tensor, Callable[..., Tensor]],
        **_: object,
    ) -> Float[Tensor, "1 node d_model"]:
        own, cfg = self.own, self.own.cfg
        position, attend = past_kv_cache_entry  # the one argument that a block hands on untouched
        q, k, v = (self._project(name, query_input[0]) for name in "QKV")
        if cfg.use_qk_norm:
            q, k = own.q_norm(q), own.k_norm(k)
        if cfg.positional_embedding_type == "rotary":
            q, k = self._rotate(q, position), self._rotate(k, position)
        window = cfg.window_size if own.attn_type == "local" else None
        softcap = cfg.attn_scores_soft_cap if cfg.attn_scores_soft_cap > 0 else None
        z = attend(q, k, v, Scoring(1 / float(own.attn_scale), window, softcap))
        return self.out(rearrange(z, "node head d -> 1 node (head d)"))


def _mlp(own: Any, kernel: Kernel) -> MLP:
    down = SharedLinear(own.W_out.T, own.b_out, kernel)
    if not hasattr(own, "W_gate"):
        return MLP(own.act_fn, SharedLinear(own.W_in.T, own.b_in, kernel), None, down)
    gate, up = (SharedLinear(weight.T, None, kernel) for weight in (own.W_gate, own.W_in))
    return MLP(own.act_fn, gate, up, down, own.b_in.detach())


class BareHooked:
    """It holds no weights of its own, and keeps each block's norms and wiring."""

    head: SharedLinear | None = None  # its unembedding is stored transposed, so a slab of it would have to be copied

    def __init__(self, adapter: ModelAdapter, kernel: Kernel) -> None:
        self._model = adapter.model
        cfg = self._model.cfg
        if cfg.positional_embedding_type not in ("standard", "rotary") or cfg.use_dynamic_ntk_rope or cfg.use_logn_attn:
            raise NotImplementedError("its attention depends on position in a way of its own")
        self._blocks = [copy.copy(block) for block in self._model.blocks]
        for block in self._blocks:
            block._modules = block._modules | {"attn": _Attention(block.attn, kernel), "mlp": _mlp(block.mlp, kernel)}
        self.kernel = kernel
        self.neurons = [NeuronModules(down=block.mlp.down) for block in self._blocks]
        self._logits = SharedLinear(self._model.unembed.W_U.T, self._model.unembed.b_U, kernel)
        self.linears = [own for block in self._blocks for own in block.modules() if isinstance(own, SharedLinear)]
        self.hook_places: list[HookPlace] = []  # its blocks still hold the model's hook points, and would call them
        self.shared = {weight.data_ptr() for weight in self._model.parameters()}

    def embed(
        self, tokens: Int[Tensor, "node"], positions: Int[Tensor, "node"]
    ) -> tuple[Float[Tensor, "node d_model"], Int[Tensor, "node"]]:
        resid = self._model.embed(tokens[None])[0].detach()
        if self._model.cfg.positional_embedding_type == "standard":
            return resid + self._model.pos_embed.W_pos.detach()[positions], positions
        needed = int(positions.max()) + 1
        for block in self._model.blocks:
            if needed > len(block.attn.rotary_cos):  # the tables grow when the model's own method meets a position
                block.attn.apply_rotary(resid.new_zeros(1, 1, 1, self._model.cfg.d_head), needed - 1)
        return resid, positions

    def block(
        self,
        layer: int,
        resid: Float[Tensor, "node d_model"],
        context: Int[Tensor, "embedded"],
        origin: Int[Tensor, "node"],
        attend: Callable[..., Tensor],
    ) -> Float[Tensor, "node d_model"]:
        return self._blocks[layer](resid[None], past_kv_cache_entry=(context[origin], attend))[0]

    def unembed(self, resid: Float[Tensor, "node d_model"]) -> Float[Tensor, "node vocab"]:
        logits = self._logits(self._model.ln_final(resid[None])[0])
        cap = self._model.cfg.output_logits_soft_cap
        return cap * (logits / cap).tanh() if cap > 0 else logits
