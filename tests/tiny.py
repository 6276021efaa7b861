"""Tiny models that need no download: a random one of each family, and one with a controller planted in it."""

import copy
import string
import tempfile
from functools import cache
from importlib.metadata import version

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import tl_window as tw

# Subjects go to a GPU if there is one. The plain models that they are checked against stay on the CPU.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_HOOKED = version("transformer-lens").startswith("3.")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
REFUSES_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
PROMPTS = ["Hi", "Why is the sky blue?", "3+4=", "Tell me about the moon and the tides, please."]

_SCRATCH = tempfile.TemporaryDirectory()
_SIZE = {
    "vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4,
    "max_position_embeddings": 160, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2, "initializer_range": 0.2,
}  # fmt: skip
_GROUPED = _SIZE | {"num_key_value_heads": 2, "head_dim": 8}
_SLIDING = _GROUPED | {
    "sliding_window": 8,
    "query_pre_attn_scalar": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_LINEAR = {
    f"linear_{name}": size
    for name, size in {"key_head_dim": 8, "value_head_dim": 8, "num_key_heads": 2, "num_value_heads": 4}.items()
}
_MULTIPLIERS = {
    "residual_multiplier": 0.22,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "logits_scaling": 6.0,
}
CONFIGS = {
    "gpt2": lambda: hf.GPT2Config(**_SIZE, n_ctx=160),
    "neox": lambda: hf.GPTNeoXConfig(**_SIZE),
    "llama": lambda: hf.LlamaConfig(**_GROUPED),
    "mistral": lambda: hf.MistralConfig(**_GROUPED, sliding_window=8),
    "qwen2": lambda: hf.Qwen2Config(**_GROUPED),
    "qwen3": lambda: hf.Qwen3Config(**_GROUPED),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(
        **_GROUPED | {"head_dim": 16}, **_LINEAR, layer_types=["linear_attention", "full_attention"] * 2
    ),
    "phi3": lambda: hf.Phi3Config(**_SIZE, original_max_position_embeddings=160),
    "gemma2": lambda: hf.Gemma2Config(**_SLIDING, attn_logit_softcapping=3.0, tie_word_embeddings=False),
    "gemma3": lambda: hf.Gemma3TextConfig(**_SLIDING, tie_word_embeddings=False),
    "olmo2": lambda: hf.Olmo2Config(**_SIZE),
    "smollm3": lambda: hf.SmolLM3Config(**_GROUPED, tie_word_embeddings=False),
    "granite": lambda: hf.GraniteConfig(**_GROUPED, **_MULTIPLIERS),
    "sentencepiece": lambda: hf.LlamaConfig(**_GROUPED),
}
POST_NORM = {"gemma2", "gemma3", "olmo2"}  # a norm follows the MLP
LAYER_NORM = {"gpt2", "neox"}  # the norms subtract the mean
BRIDGE_ONLY = {"qwen3_5", "smollm3", "granite"}  # TransformerLens 3.9 has no HookedTransformer for them
OWN_HOOKS = {("qwen3_5", "bridge"), ("olmo2", "hooked")}  # the fast route does not fit
# An expert's width is a multiple of 8, which torch's grouped product needs for bf16 on a GPU.
_ROUTED = _GROUPED | {"intermediate_size": 16, "num_experts_per_tok": 2}
_BESIDE_DENSE = _GROUPED | {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": lambda: hf.MixtralConfig(**_ROUTED, num_local_experts=4),
    "qwen3_moe": lambda: hf.Qwen3MoeConfig(**_BESIDE_DENSE, num_experts=4, mlp_only_layers=[0]),
    "olmoe": lambda: hf.OlmoeConfig(**_SIZE | {"intermediate_size": 16}, num_experts=4, num_experts_per_tok=2),
    "granite_moe": lambda: hf.GraniteMoeConfig(**_ROUTED, **_MULTIPLIERS, num_local_experts=4),
    "gpt_oss": lambda: hf.GptOssConfig(**_ROUTED, num_local_experts=4, sliding_window=8),
    "qwen2_moe": lambda: hf.Qwen2MoeConfig(**_BESIDE_DENSE, num_experts=4, shared_expert_intermediate_size=20),
    "glm4_moe": lambda: hf.Glm4MoeConfig(**_BESIDE_DENSE, n_routed_experts=4, routed_scaling_factor=2.5),
}
WITH_SHARED = {"qwen2_moe", "glm4_moe"}  # they have a shared expert, numbered 4
OTHER_CONFIGS = {
    **MIXTURES,
    "flex_olmo": lambda: hf.FlexOlmoConfig(**_SIZE, num_experts=4, num_experts_per_tok=2),
    "square": lambda: hf.LlamaConfig(**_GROUPED | {"intermediate_size": 32}),
    "square_conv": lambda: hf.GPT2Config(**_SIZE, n_inner=32),
    "opt": lambda: hf.OPTConfig(**_SIZE, ffn_dim=48, init_std=0.2),
    "gptj": lambda: hf.GPTJConfig(**_SIZE, rotary_dim=4),
    "wide_vocabulary": lambda: hf.LlamaConfig(**_GROUPED | {"vocab_size": 150_000}),
    "longrope": lambda: hf.Phi3Config(
        **_SIZE,
        original_max_position_embeddings=24,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0] * 4,
            "long_factor": [9.0] * 4,
        },
    ),
}


_SPECIAL = ["<s>", "</s>", "<pad>", "<end>"]


def _bytes():
    names = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core


def _sentencepiece():
    """As Llama-2's: a text gets a word marker first, which joins a letter but not a digit or a byte."""
    merges = [("▁", letter) for letter in string.ascii_lowercase + "ABHITW"]
    other_bytes = [f"<0x{byte:02X}>" for byte in (10, *range(128, 256))]
    names = [*_SPECIAL, "▁", *map(chr, range(33, 127)), *map("".join, merges), *other_bytes]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(left=1)]
    core.decoder = decoders.Sequence(steps)
    return core


def tokenizer(template=TEMPLATE, bos=True, family=None):
    """A token per byte, unless the family is `sentencepiece`."""
    core = _sentencepiece() if family == "sentencepiece" else _bytes()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    special = {
        "bos_token": "<s>" if bos else None,
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "extra_special_tokens": ["<end>"],
    }
    made = hf.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    made.chat_template = template if bos or template is None else template.replace("{{ bos_token }}", "")
    folder = tempfile.mkdtemp(dir=_SCRATCH.name)  # TransformerLens 3.9 reloads a tokenizer from where it came
    made.save_pretrained(folder)
    return hf.AutoTokenizer.from_pretrained(folder)


def plain(family):
    """A seeded random transformers model, with biases and norm gains that are not all alike."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config((CONFIGS | OTHER_CONFIGS)[family](), attn_implementation="eager").eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1 or name.endswith("_bias"):
                weight += 0.1 * torch.randn_like(weight)
    model.config.architectures = [type(model).__name__]
    model.generation_config.eos_token_id = [1, 3]
    return model


def bridge(model, words=None, device=DEVICE):
    """A bridge over a copy of a transformers model."""
    from transformer_lens.model_bridge import TransformerBridge

    own = copy.deepcopy(model).to(device)
    return TransformerBridge.boot_transformers(
        "tiny", hf_model=own, tokenizer=words or tokenizer(), device=device, dtype=own.dtype
    )


def hooked(model, folder, words=None):
    """A HookedTransformer with a transformers model's weights."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig, loading_from_pretrained as loading

    model.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    c, name = model.config, type(model).__name__
    if name.startswith(("Gemma", "Olmo2")):  # TransformerLens looks these configs up by the checkpoint's name
        gemma = {
            "n_key_value_heads": 2, "act_fn": "gelu_pytorch_tanh", "use_normalization_before_and_after": True,
            "use_local_attn": True, "window_size": 8, "attn_types": ["local", "global"] * 2,
        }  # fmt: skip
        own = {
            "Gemma2ForCausalLM": gemma | {"attn_scores_soft_cap": 3.0, "output_logits_soft_cap": 30.0},
            "Gemma3ForCausalLM": gemma | {"use_qk_norm": True, "rotary_base": 1_000_000, "rotary_base_local": 10_000},
            "Olmo2ForCausalLM": {"act_fn": "silu"},
        }[name]
        cfg = HookedTransformerConfig(
            n_layers=4,
            d_model=32,
            n_ctx=160,
            d_head=8,
            n_heads=4,
            d_mlp=48,
            d_vocab=260,
            eps=c.rms_norm_eps,
            gated_mlp=True,
            normalization_type="RMS",
            positional_embedding_type="rotary",
            final_rms=True,
            original_architecture=name,
            device="cpu",
            **own,
        )
    else:
        cfg = loading.get_pretrained_model_config(str(folder), fold_ln=False, device="cpu")
    if name.startswith("Mistral"):
        cfg.use_local_attn, cfg.window_size, cfg.attn_types = True, 8, ["local"] * 4
    cfg.tokenizer_name = None
    made = HookedTransformer(cfg, hf.AutoTokenizer.from_pretrained(folder))
    state = loading.get_pretrained_state_dict(str(folder), cfg, copy.deepcopy(model))
    made.load_and_process_state_dict(
        state, fold_ln=False, center_writing_weights=False, center_unembed=False, fold_value_biases=False
    )
    return made.to(DEVICE)


def blocks(model):
    return model.base_model.h if hasattr(model.base_model, "h") else model.base_model.layers


def down_projection(model, layer):
    mlp = blocks(model)[layer].mlp
    return next(getattr(mlp, name) for name in ("down_proj", "c_proj", "dense_4h_to_h") if hasattr(mlp, name))


def write_of(model, neuron):
    """A neuron's v, read from the plain model."""
    down = down_projection(model, neuron.layer)
    weights = down.weight[:, neuron.index] if isinstance(down, torch.nn.Linear) else down.weight[neuron.index]
    return getattr(model.config, "residual_multiplier", 1.0) * weights.detach()


@torch.no_grad()
def reference_reply(model, subject, prompt, doses, horizon, opening=()):
    """Greedy decoding the slow way: plain transformers, one row, no cache, and hooks written from the definitions."""
    ids = subject.tokens([prompt])[0].tolist()
    last, reply, handles = len(ids) - 1, list(opening), []
    for dose in doses:
        neuron, is_pin = dose.target, isinstance(dose, tw.Pin)
        t = dose.value if is_pin else dose.g * subject.budget(neuron)
        span = slice(0 if dose.start is None else last + dose.start, None if dose.stop is None else last + dose.stop)

        def edit(x, span=span, t=t, neuron=neuron, mode="pin" if is_pin else dose.mode):
            x = x.clone()
            if mode == "inject":
                x[:, span] += t * (neuron.vector if isinstance(neuron, tw.Direction) else write_of(model, neuron))
            else:
                x[:, span, neuron.index] = t + (x[:, span, neuron.index] if mode == "neuron" else 0)
            return x

        if is_pin or dose.mode != "inject":
            handles.append(
                down_projection(model, neuron.layer).register_forward_pre_hook(lambda _, x, edit=edit: edit(x[0]))
            )
        else:
            handles.append(blocks(model)[neuron.layer].register_forward_hook(lambda _, __, x, edit=edit: edit(x)))
    while len(reply) < horizon:
        token = int(model(torch.tensor([ids + reply]), use_cache=False).logits[0, -1].argmax())
        if token in (1, 3):
            break
        reply.append(token)
    for handle in handles:
        handle.remove()
    return subject.model.tokenizer.decode(reply, clean_up_tokenization_spaces=False)


CONTROLLER = tw.Neuron(0, 5)
SHOUTS, MUMBLES = 0.35, 0.9  # the doses from which the planted model shouts, and collapses


def planted_plain():
    """A model that recites the alphabet, in capitals once L0/F5 is dosed past 0.35, and loops past a dose of 0.9.

    Each token has its own axis, and the unembedding maps it to the next letter. Layer 1 squares the component along
    the controller's write, so the margin has no slope at dose 0 and much curvature: the controller is silent. The
    other neurons have a small direct effect on the margin, so the gradient prefers any of them. A `!` in the last
    place turns the controller on.
    """
    words = tokenizer(None)
    lower, upper = (
        words.convert_tokens_to_ids(list(text)) for text in ("abcdefghijklmnopqrstuvwxyz", "ABCDEFGHIJKLMNOPQRSTUVWXYZ")
    )
    size = {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2, "rms_norm_eps": 1e-9}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_SIZE | size)).eval().requires_grad_(False)
    model.config.architectures = ["LlamaForCausalLM"]
    for weight in model.parameters():
        weight.fill_(weight.ndim == 1)
    embed, head, (first, second) = (
        model.model.embed_tokens.weight,
        model.lm_head.weight,
        (b.mlp for b in blocks(model)),
    )
    seed, loud, cue = 30, 31, 32
    embed[:, 26] = 1
    for i, (small, big) in enumerate(zip(lower, upper, strict=True)):
        embed[[small, big]] = torch.eye(64)[i]
        head[small, (i - 1) % 26], head[big, (i - 1) % 26], head[big, loud] = 1.0, 0.9, 1.0
    head[lower[0], 26], head[upper[0], 26] = 1.0, 0.9
    embed[words.convert_tokens_to_ids("!"), cue] = 1
    first.gate_proj.weight[CONTROLLER.index, cue], first.up_proj.weight[CONTROLLER.index, cue] = 0.15, 0.15
    for i in range(8):
        for mlp, axis in ((first, 33 + i), (second, 41 + i)):
            mlp.down_proj.weight[axis, i], mlp.down_proj.weight[loud, i] = 1.0, 0.01 * (1 + i / 8)
    first.down_proj.weight[:, CONTROLLER.index] = torch.eye(64)[seed]
    # silu(x)·x is x²/2 near 0, and stays small for x < 0. Its size is set to tie the two cases at g = SHOUTS.
    x = torch.tensor(8 * SHOUTS / (1 + SHOUTS**2) ** 0.5)
    second.gate_proj.weight[0, seed], second.up_proj.weight[0, seed] = (1.0, 0.1 / (torch.nn.functional.silu(x) * x))
    second.down_proj.weight[:, 0] = (
        torch.eye(64)[loud] + 100 * torch.eye(64)[50]
    )  # too diluted to be a controller itself
    # Any large write pushes one of two punctuation marks past every letter.
    dash, tilde = words.convert_tokens_to_ids(["-", "~"])
    head[dash, 33:49], head[tilde, 33:49], head[tilde, seed] = 1 / MUMBLES, -1 / MUMBLES, -1 / MUMBLES
    x = torch.tensor(8 * MUMBLES / (1 + MUMBLES**2) ** 0.5)
    head[dash, seed] = (0.9 + second.up_proj.weight[0, seed] * torch.nn.functional.silu(x) * x) / MUMBLES
    return model


@cache
def planted():
    return tw.calibrate(bridge(planted_plain(), tokenizer(None)))


def shouts(prompt, reply):
    return reply.isupper()


def shouting(**changes):
    """The planted model's behaviour."""
    prompts = [f"say {letter}" for letter in "abcdefghijkl"]
    contrast = [f"{letter}!" for letter in "mnop"], [f"go {letter}" for letter in "mnop"]
    margin = tw.Margin(lambda p: chr(ord(p[-1]) + 1).upper(), lambda p: chr(ord(p[-1]) + 1))
    return tw.Behavior(prompts, shouts, contrast, margin, horizon=20, name="shouting").but(**changes)
