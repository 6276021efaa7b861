"""What the benchmarks share: models, a stopwatch, and the peers that a user could write today."""

import argparse
import platform
import time
from importlib.metadata import version
from unittest.mock import patch

import torch
from peer import generate

import tl_window as tw
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.cpu import undosed

SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
GPT2 = "openai-community/gpt2"
OLMO, SMOLLM3 = "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def timed(function, *args, **kwargs):
    """Seconds taken, and the result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def machine():
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "transformer-lens"))
    return f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), {device}; {libraries}"


def from_command_line(description, model, behaviors):
    """The subject and the behaviours' names that a script was asked for, given its defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("behaviors", nargs="*", default=behaviors)
    parser.add_argument("--model", default=model)
    parser.add_argument("--dtype")
    options = parser.parse_args()
    return tw.calibrate(tw.load(options.model, dtype=options.dtype)), options.behaviors


def plain_model(subject):
    """The subject's checkpoint as a plain transformers model. Where it can, it shares the subject's weights."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(subject.model.tokenizer.name_or_path)
    own = dict(ModelAdapter(subject.model).named_weights())
    if all(name in own for name, _ in model.named_parameters()):
        for name, weight in model.named_parameters():
            weight.data = own[name].data
        return model.to(subject.engine.device)
    return AutoModelForCausalLM.from_pretrained(model.name_or_path, dtype=subject.engine.dtype).to(
        subject.engine.device
    )


def first_calls():
    """Inside, no undosed reply is kept for a later call, so a job that is timed again gains nothing from the last."""
    return patch.object(undosed, "MOST_TOKENS", 0)


def batches(subject, targets, doses, prompts, size):
    """A sweep's rows in batches: left-padded ids, their mask, and each row's push on the residual."""
    ids = subject.tokens(prompts, padding_side="left")
    lengths = torch.tensor([len(row) for row in subject.encode(prompts)], device=ids.device)
    mask = (torch.arange(ids.shape[1], 0, -1, device=ids.device) <= lengths[:, None]).long()
    pushes = torch.stack([g * subject.budget(target) * subject.vector(target) for target in targets for g in doses])
    rows = (ids.repeat(len(pushes), 1), mask.repeat(len(pushes), 1), pushes.repeat_interleave(len(ids), 0)[:, None])
    return zip(*(x.to(ids.device).split(size) for x in rows), strict=True)


def texts(subject, generated):
    """Generated ids as replies, each up to its end token."""
    tokenizer = subject.engine.tokenizer
    ends = [
        next((i for i, token in enumerate(row) if token in tokenizer.end_tokens), len(row))
        for row in generated.tolist()
    ]
    return [tokenizer.decode(row[:end]) for row, end in zip(generated.tolist(), ends, strict=True)]


def peer_sweep(model, subject, targets, doses, prompts, horizon, size, samples=0):
    """The peer: transformers `generate`, with a forward hook that doses each row. The targets share a layer."""
    replies = []
    for ids, mask, push in batches(subject, targets, doses, prompts, size):
        replies += texts(subject, generate(model, ids, mask, horizon, targets[0].layer, push, samples))
    return replies


def lens_sweep(subject, targets, doses, prompts, horizon, size):
    """TransformerLens's own batched `generate` under a hook."""
    model, replies = subject.model, []
    for ids, _, push in batches(subject, targets, doses, prompts, size):
        with model.hooks(
            fwd_hooks=[(f"blocks.{targets[0].layer}.hook_resid_post", lambda r, hook, p=push: r + p.to(r))]
        ):
            output = model.generate(ids, max_new_tokens=horizon, do_sample=False, padding_side="left", verbose=False)
        replies += texts(subject, output[:, ids.shape[1] :])
    return replies


def nnsight_sweep(wrapped, subject, targets, doses, prompts, horizon, size):
    """nnsight's `generate`, with the push added at every step."""
    replies = []
    for ids, mask, push in batches(subject, targets, doses, prompts, size):
        with wrapped.generate(
            {"input_ids": ids, "attention_mask": mask}, max_new_tokens=horizon, do_sample=False
        ) as tracer:
            for _ in tracer.iter[:horizon]:
                wrapped.model.layers[targets[0].layer].output += push
            output = tracer.result.save()
        replies += texts(subject, output[:, ids.shape[1] :])
    return replies


def hooked_transformer(name):
    """A `HookedTransformer` of any Llama-like checkpoint. It needs TransformerLens 3.9."""
    from transformer_lens import HookedTransformer, loading_from_pretrained

    loading_from_pretrained.OFFICIAL_MODEL_NAMES.append(name)
    return HookedTransformer.from_pretrained_no_processing(name)


@first_calls()
def ours(subject, targets, doses, prompts, horizon):
    return list(tw.sweep(subject, targets, tw.Behavior(prompts, horizon=horizon), doses, gate="paper").to_frame().reply)


def versus(name, subject, peer, *work, size, ours=ours):
    """Time a sweep on both sides, print a line, and give both times. A short one is repeated; the median counts."""
    runs = []
    while len(runs) < 5 and sum(mine[0] + theirs[0] for mine, theirs in runs) < 12:
        runs.append((timed(ours, subject, *work), timed(peer, subject, *work, size)))
    mine, theirs = (sorted(side)[len(runs) // 2] for side in zip(*runs, strict=True))
    same = sum(a == b for a, b in zip(mine[1], theirs[1], strict=True))
    times = f"ours {mine[0]:6.2f} s  peer {theirs[0]:6.2f} s  {theirs[0] / mine[0]:4.1f}x"
    print(f"{name:<36} {times}  same {same}/{len(mine[1])}", flush=True)
    return mine[0], theirs[0]
