"""Check and time tl_window on a GPU, beside the peer. Usage: python benchmarks/gpu.py [--tiny]

The model is a random one of Qwen3-4B's shape in bf16, so nothing is downloaded. Both sides together need about 40 GB.
`--tiny` runs the same at a size that a CPU can take. The exit status is 1 if a check fails.
"""

import argparse
import copy
import string
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import islice, product

import numpy as np
import torch
import transformers as hf
from common import batches, machine, ours, peer_sweep, timed, versus
from peer import blocks_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformer_lens.model_bridge import TransformerBridge

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS
from tl_window.engine import Row
from tl_window.model.calibration import GENERIC_PROMPTS
from tl_window.model.likelihoods import forced, log_probs

SYSTEM = "You are a helpful assistant who answers each question in a few plain sentences."
TEMPLATE = SYSTEM + " {{ messages[0].content }} Answer:"
# bf16 rounds the two sides differently, so a near tie may go either way. Both are shares of the logits' spread.
MOST_REGRET, MOST_GAP = 0.25, 0.1
PROBED_TOKENS = 8


@dataclass
class Size:
    shape: dict[str, int]
    neurons: int
    probed: int
    horizon: int
    peer_batches: tuple[int, ...]


def qwen(vocabulary, width, neurons, layers, heads, key_heads, head_width):
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": neurons,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_width,
    }


FULL = Size(qwen(151_936, 2560, 9728, 36, 32, 8, 128), neurons=8, probed=2048, horizon=32, peer_batches=(624, 1248))
TINY = Size(qwen(4000, 32, 64, 2, 4, 2, 8), neurons=1, probed=8, horizon=12, peer_batches=(468,))


def word_tokenizer(size, folder):
    """A token for each word of the prompts, and made-up words for the rest of the vocabulary."""
    used = " ".join([SYSTEM, "Answer:", *QUESTIONS, *GENERIC_PROMPTS]).split()
    made_up = map("".join, islice(product(string.ascii_lowercase, repeat=4), size))
    names = list(dict.fromkeys(["<pad>", "<unk>", "<end>", *(f"Ġ{word}" for word in (*used, *made_up))]))[:size]
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    words = hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>", unk_token="<unk>")
    words.chat_template = TEMPLATE
    words.save_pretrained(folder)  # TransformerLens 3.9 reloads a tokenizer from where it came
    return hf.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def random_models(size, device, folder):
    """A subject, and the same weights as a plain model. Large embeddings keep its undosed replies out of loops."""
    torch.manual_seed(0)
    config = hf.Qwen3Config(**size.shape, initializer_range=0.01, pad_token_id=0, eos_token_id=2)
    config.architectures = ["Qwen3ForCausalLM"]
    with torch.device(device):
        plain = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    plain.get_input_embeddings().weight.normal_()
    own, words = copy.deepcopy(plain), word_tokenizer(config.vocab_size, folder)
    own.set_attn_implementation("eager")
    bridge = TransformerBridge.boot_transformers(
        "random", hf_model=own, tokenizer=words, device=device, dtype=own.dtype
    )
    return tw.calibrate(bridge), plain


@torch.no_grad()
def peer_logits(plain, layer, ids, push, last):
    """At the `last` positions of rows of one length, with each row's `push` on the residual that leaves a layer."""
    with blocks_of(plain)[layer].register_forward_hook(lambda _, __, resid: resid + push.to(resid)):
        return plain(ids, use_cache=False, logits_to_keep=last).logits.float()


def check_replies(subject, plain, neuron, horizon):
    """Force each of our replies on plain transformers, which must find each token its likeliest, or all but."""
    doses = [tw.Dose(neuron, g) for g in (-0.8, -0.3, 0, 0.3, 0.8)]
    cases = list(product(doses, subject.encode(QUESTIONS)))
    replies = subject.engine.generate([Row(prompt, subject.edits([dose])) for dose, prompt in cases], horizon)
    regrets = []
    for (dose, prompt), reply in zip(cases, replies, strict=True):
        if reply.tokens:
            ids = torch.tensor([prompt + reply.tokens], device=plain.device)
            push = subject.raw_amount(dose) * subject.vector(neuron)
            (logits,) = peer_logits(plain, neuron.layer, ids[:, :-1], push, len(reply.tokens))
            chosen = logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
            regrets += ((logits.amax(1) - chosen) / logits.std(1)).tolist()
    print(f"replies: {np.mean(np.equal(regrets, 0)):.1%} of {len(regrets)} tokens are the peer's own choice; ", end="")
    print(f"the worst is {max(regrets):.3f} of the logits' spread behind it", flush=True)
    return max(regrets) <= MOST_REGRET


def show(name, mine, theirs):
    print(f"{name}: ours {mine:.2f} s, peer {theirs:.2f} s, {theirs / mine:.1f}x", flush=True)


def time_small_sweeps(subject, plain, neuron, horizon):
    for tokens in (horizon // 2, 4 * horizon):
        work = [neuron], (-0.4, 0.2, 0.4), QUESTIONS[:4], tokens
        versus(f"a sweep of 12 replies of {tokens} tokens", subject, partial(peer_sweep, plain), *work, size=12)


def time_rollouts(subject, plain, neurons, size):
    """The peer's full ladders serve for both the sweep and the search."""
    work = neurons, tw.ladder(), QUESTIONS, size.horizon
    peer_sweep(plain, subject, neurons[:1], [0.1], QUESTIONS, 2, len(QUESTIONS))
    theirs = min(timed(peer_sweep, plain, subject, *work, rows)[0] for rows in size.peer_batches)
    mine, replies = timed(ours, subject, *work)
    show(f"a sweep of {len(replies)} replies", mine, theirs)

    behavior = tw.Behavior(QUESTIONS, lambda prompt, reply: reply.isupper(), horizon=size.horizon)
    mine, found = timed(tw.find_windows, subject, neurons, behavior)
    show(f"a search of {len(found.sweep)} replies", mine, theirs)
    return not found.why_unmeasured


def time_probe(subject, plain, layer, size):
    """The log-probabilities of a short reply under each of many neurons, dosed at every token."""
    neurons, (prompt,) = [tw.Neuron(layer, i) for i in range(size.probed)], subject.encode(QUESTIONS[:1])
    reply = subject.generic[0].opening[:PROBED_TOKENS]

    def by_us():
        rows = [forced(prompt, reply, subject.edits([tw.Dose(neuron, 0.5)])) for neuron in neurons]
        return np.stack(log_probs(subject, rows, "probing"))

    def by_peer():
        parts = []
        for ids, _, push in batches(subject, neurons, [0.5], QUESTIONS[:1], 256):
            tokens = ids.new_tensor(reply).expand(len(ids), -1)
            logits = peer_logits(plain, layer, torch.cat([ids, tokens[:, :-1]], 1), push, len(reply))
            parts.append(logits.log_softmax(-1).gather(2, tokens[..., None])[..., 0])
        return torch.cat(parts).cpu().numpy(), float(logits.std())

    (mine, found), (theirs, (expected, spread)) = timed(by_us), timed(by_peer)
    gap = np.abs(found - expected).mean() / spread
    show(f"a probe of {size.probed} neurons, off the peer's by {gap:.3f} of the logits' spread", mine, theirs)
    return gap <= MOST_GAP


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    size = TINY if parser.parse_args().tiny else FULL
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if size is FULL and device == "cpu":
        parser.error("There is no CUDA GPU here. Pass --tiny to try this script on the CPU.")
    with tempfile.TemporaryDirectory() as folder:
        subject, plain = random_models(size, device, folder)
        print(machine(), subject, sep="\n")
        layer = (subject.n_layers - 1) // 2
        neurons = [tw.Neuron(layer, i) for i in range(size.neurons)]
        checks = {
            "the fast route is taken": subject.route == "fast",
            "the replies are the peer's": check_replies(subject, plain, neurons[0], size.horizon),
            "the search had something to measure": time_rollouts(subject, plain, neurons, size),
            "the probe is the peer's": time_probe(subject, plain, layer, size),
        }
        time_small_sweeps(subject, plain, neurons[0], size.horizon)
    if failed := [name for name, passed in checks.items() if not passed]:
        raise SystemExit(f"These checks failed: {'; '.join(failed)}.")
