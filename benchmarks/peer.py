"""The peer: transformers `generate`, with a forward hook that doses each row. It knows nothing of tl_window.

As a script it does what `tl-window sweep` does, without the gate: it loads a model, measures ‖r‖, and sweeps.
Usage: python benchmarks/peer.py JOB.json
"""

import json
import sys
from pathlib import Path

import torch


def blocks_of(model):
    return model.base_model.h if hasattr(model.base_model, "h") else model.base_model.layers


def generate(model, ids, mask, horizon, layer, push, samples=0):
    """Each row's new tokens, with its `push` added to the residual that leaves a layer; greedy, or some `samples`."""
    options = {"do_sample": False}
    if samples:
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": samples}
        push = push.repeat_interleave(samples, 0)
    with blocks_of(model)[layer].register_forward_hook(lambda _, __, resid: resid + push.to(resid)):
        output = model.generate(ids, attention_mask=mask, max_new_tokens=horizon, pad_token_id=0, **options)
    return output[:, ids.shape[1] :]


@torch.no_grad()
def script(checkpoint, dtype, generic, layer, neurons, doses, prompts, horizon, size):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def encode(texts):
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return batch.input_ids, batch.attention_mask

    block, norms = blocks_of(model)[layer], []
    with block.register_forward_hook(lambda _, __, resid: norms.append(resid[:, -1].float().norm(dim=-1))):
        generate(model, *encode(generic), 20, layer, torch.zeros(1))
    writes = block.mlp.c_proj.weight if hasattr(block.mlp, "c_proj") else block.mlp.down_proj.weight.T
    units = torch.cat(norms[1:]).median() * torch.nn.functional.normalize(writes[neurons].float())
    pushes = torch.stack([g * unit for unit in units for g in doses])
    rows = [x.repeat(len(pushes), 1) for x in encode(prompts)] + [pushes.repeat_interleave(len(prompts), 0)[:, None]]
    for ids, mask, push in zip(*(x.split(size) for x in rows), strict=True):
        print(tokenizer.batch_decode(generate(model, ids, mask, horizon, layer, push)))


if __name__ == "__main__":
    script(**json.loads(Path(sys.argv[1]).read_text()))
