"""Train small TopK SAEs on SmolLM2-135M-Instruct with SAELens, on the model's own sampled replies.

Usage: python benchmarks/train_saes.py FOLDER. It needs the `sae` extra, and no data set.
"""

import sys
from pathlib import Path

import torch
from common import SMALL, timed
from sae_lens import SAE, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from sae_lens.training.sae_trainer import SAETrainer

import tl_window as tw
from tl_window.behaviors.languages import TRANSLATED
from tl_window.behaviors.questions import VARIED_PROMPTS
from tl_window.engine import Row, Site
from tl_window.model.activations import values_at

LAYERS = (8, 15, 22)
FEATURES, ACTIVE = 2304, 32
EPOCHS, BATCH = 6, 512
STYLES = (
    "", "Answer with a numbered list.", "Answer with Python code only.", "Begin by apologising.", "Answer with a poem.",
    "Answer with a fairy tale.", "Answer in one sentence.", "Answer as a letter.",
)  # fmt: skip


def texts(subject):
    """Rows that read each question and its sampled reply. No question is among those that windows are measured on."""
    prompts = [f"{prompt} {style}".strip() for prompt in VARIED_PROMPTS for style in STYLES]
    prompts += [question for questions in TRANSLATED.values() for question in questions] * 4
    replies = tw.generate(subject, prompts, horizon=56, temperature=0.9, top_p=0.95, samples=3)
    asked = [ids for ids in subject.encode(prompts) for _ in range(3)]
    openings = [subject.engine.tokenizer.encode(reply) for reply in replies]
    return [
        Row(ids, opening=opening, reads=tuple(range(subject.question_step(ids), len(opening) + 1)))
        for ids, opening in zip(asked, openings, strict=True)
    ]


def trained(residuals, layer):
    config = TopKTrainingSAEConfig(
        d_in=residuals.shape[1],
        d_sae=FEATURES,
        k=ACTIVE,
        normalize_activations="expected_average_only_in",
        metadata=SAEMetadata(model_name=SMALL, hook_name=f"blocks.{layer}.hook_resid_post"),
    )
    schedule = SAETrainerConfig(
        total_training_samples=EPOCHS * len(residuals),
        train_batch_size_samples=BATCH,
        lr=2e-3,
        lr_end=2e-4,
        lr_decay_steps=len(residuals) // BATCH,
        dead_feature_window=100,
        n_batches_for_norm_estimate=10,
    )
    batches = iter(lambda: residuals[torch.randint(len(residuals), (BATCH,))], None)
    return SAETrainer(schedule, TopKTrainingSAE(config), batches).fit()


@torch.no_grad()
def quality(sae, held_out):
    activations = sae.encode(held_out)
    unexplained = (sae.decode(activations) - held_out).square().sum() / (held_out - held_out.mean(0)).square().sum()
    return f"{1 - unexplained:.0%} of held-out variance; {activations.any(0).sum()} of {FEATURES} features fire"


if __name__ == "__main__":
    torch.manual_seed(0)
    subject = tw.calibrate(tw.load(SMALL))
    rows = texts(subject)
    sites = [Site("resid", layer) for layer in LAYERS]
    held_out = values_at(subject, rows[::10], sites)
    training = values_at(subject, [row for i, row in enumerate(rows) if i % 10], sites)
    for site in sites:
        folder = Path(sys.argv[1]) / f"layer-{site.layer}"
        seconds, sae = timed(trained, training[site], site.layer)
        sae.save_inference_model(folder)
        found = quality(SAE.load_from_disk(folder), held_out[site])
        print(f"layer {site.layer}: {len(training[site]):,} tokens, {seconds:.0f} s; {found}", flush=True)
