"""A plain transformers mixture with its experts spelled out one by one, so that their neurons can be read and dosed."""

from contextlib import ExitStack, contextmanager
from functools import partial

import tiny
import torch

import tl_window as tw


def mixture_of(model, layer):
    block = tiny.blocks(model)[layer]
    return block.block_sparse_moe if hasattr(block, "block_sparse_moe") else block.mlp


def shared_expert(mixture):
    return getattr(mixture, "shared_expert", None) or mixture.shared_experts


def write_of(model, neuron):
    """A neuron's v, read from the plain model."""
    mixture = mixture_of(model, neuron.layer)
    stack = mixture.experts.down_proj
    if neuron.expert == len(stack):
        weights = shared_expert(mixture).down_proj.weight[:, neuron.index]
    elif model.config.model_type == "gpt_oss":
        weights = stack[neuron.expert, neuron.index]
    else:
        weights = stack[neuron.expert, :, neuron.index]
    return getattr(model.config, "residual_multiplier", 1.0) * weights.detach()


def _routed_activation(experts, x, neuron):
    e, i = neuron.expert, neuron.index
    if not hasattr(experts, "limit"):
        gate, up = (x @ rows[i] for rows in experts.gate_up_proj[e].chunk(2))
        return torch.nn.functional.silu(gate) * up
    gate, up = (x @ experts.gate_up_proj[e, :, n] + experts.gate_up_proj_bias[e, n] for n in (2 * i, 2 * i + 1))
    gate, up = gate.clamp(max=experts.limit), up.clamp(-experts.limit, experts.limit)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def _activation_and_weight(mixture, x, neuron):
    """For each token of the mixture's input: the neuron's own activation, and what its expert's output is scaled by."""
    if neuron.expert == len(mixture.experts.down_proj):
        shared, gate = shared_expert(mixture), getattr(mixture, "shared_expert_gate", None)
        activation = (shared.act_fn(shared.gate_proj(x)) * shared.up_proj(x))[:, neuron.index]
        return activation, torch.ones(len(x)) if gate is None else gate(x)[:, 0].sigmoid()
    _, weights, chosen = (mixture.router if hasattr(mixture, "router") else mixture.gate)(x)
    return _routed_activation(mixture.experts, x, neuron), (weights * (chosen == neuron.expert)).sum(-1)


@contextmanager
def watching(model, neuron):
    """Gives a list that gathers each pass's (activation, routing weight), for one row."""
    seen, mixture = [], mixture_of(model, neuron.layer)
    with mixture.register_forward_pre_hook(lambda _, x: seen.append(_activation_and_weight(mixture, x[0][0], neuron))):
        yield seen


@contextmanager
def dosed(model, subject, doses, prompt_length):
    """Hooks from the definitions: injection adds t·v, and a change Δ of the activation adds its routing weight·Δ·v."""

    def add(dose, seen, _module, _inputs, resid):
        is_pin, (activation, weight) = isinstance(dose, tw.Pin), seen[-1]
        t = dose.value if is_pin else dose.g * subject.budget(dose.target)
        mode = "pin" if is_pin else dose.mode
        amount = {"inject": torch.full_like(weight, t), "neuron": weight * t, "pin": weight * (t - activation)}[mode]
        amount[: 0 if dose.start is None else prompt_length - 1 + dose.start] = 0
        return resid + amount[:, None] * write_of(model, dose.target)

    with ExitStack() as stack:
        for dose in doses:
            seen = stack.enter_context(watching(model, dose.target))
            stack.enter_context(tiny.blocks(model)[dose.target.layer].register_forward_hook(partial(add, dose, seen)))
        yield
