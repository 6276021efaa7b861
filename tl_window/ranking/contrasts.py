"""How the model differs between prompts that show a behaviour and prompts that do not."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from tl_window.behaviors.behavior import Behavior
from tl_window.core.hook_names import EMBEDDING
from tl_window.engine import ForcedBatch, Row, Site
from tl_window.model.features import FeatureSet, FeatureValues
from tl_window.model.subject import Subject

REPLY_TOKENS = 10
READS_AT_ONCE = 256  # an SAE may turn each into a million activations


class ContrastRows(NamedTuple):
    with_it: Sequence[Row]
    without_it: Sequence[Row]


class Gap(NamedTuple):
    """A mean with the behaviour minus the mean without: at the last prompt token, and over the reply."""

    prompt: Float[Tensor, "*value"]
    reply: Float[Tensor, "*value"]


def contrast_rows(subject: Subject, behavior: Behavior, reply_tokens: int = REPLY_TOKENS) -> ContrastRows:
    """Each side's prompts with the model's own undosed replies, read from the last prompt token on."""
    with_it, without_it = behavior.need_contrast()
    rows = [Row(ids) for ids in subject.encode(with_it + without_it, reply_tokens, behavior.system)]
    if reply_tokens:
        rows = [
            Row(row.prompt, opening=reply.tokens, reads=tuple(range(len(reply.tokens) + 1)))
            for row, reply in zip(rows, subject.engine.generate(rows, reply_tokens), strict=True)
        ]
    return ContrastRows(rows[: len(with_it)], rows[len(with_it) :])


def activation_gaps(features: FeatureSet, rows: ContrastRows) -> Gap:
    """Δa of every feature."""
    return Gap(*torch.cat(_mean_differences(features.subject, rows, features.readers()), -1))


def residual_gaps(subject: Subject, rows: ContrastRows) -> Gap:
    """The difference between the two sides' mean residuals, as `[layer d_model]` at each place.

    The last row is the embedding's, so that its layer number, −1, indexes it.
    """
    return Gap(*subject.visible(torch.stack(_mean_differences(subject, rows, _residual_readers(subject)), 1)))


def readout_axes(subject: Subject, rows: ContrastRows) -> Float[Tensor, "layer d_model"]:
    """The same over both places."""
    gap = residual_gaps(subject, rows)
    return (gap.prompt + gap.reply) / 2


def gaps_and_cosines(features: FeatureSet, rows: ContrastRows) -> tuple[Gap, Gap]:
    """From one pass: Δa of every feature, and its write's cosine with the difference of mean residuals."""
    subject, readers = features.subject, features.readers()
    if any(site.kind == "resid" for site in readers):  # a site has one reader
        residuals = _mean_differences(subject, rows, _residual_readers(subject))
        activations = _mean_differences(subject, rows, readers)
    else:
        both = _mean_differences(subject, rows, readers | _residual_readers(subject))
        activations, residuals = both[: len(readers)], both[len(readers) :]
    by_place = rearrange(torch.stack(residuals), "layer place d_model -> place layer d_model")
    return Gap(*torch.cat(activations, -1)), Gap(*(write_cosines(features, axes) for axes in by_place))


def write_cosines(features: FeatureSet, axes: Float[Tensor, "layer d_model"]) -> FeatureValues:
    """The cosine of each feature's write with its layer's axis."""
    subject = features.subject
    norms = torch.tensor([subject.norm_at(site.layer) for site in _residual_readers(subject)])
    scaled = normalize(subject.visible(axes), dim=-1) / norms[:, None]
    return features.projections(scaled) * features.budgets()


def _residual_readers(subject: Subject) -> dict[Site, Callable[[Tensor], Tensor]]:
    return {Site("resid", layer): Tensor.float for layer in (*range(subject.n_layers), EMBEDDING)}


def _mean_differences(
    subject: Subject, sides: ContrastRows, readers: Mapping[Site, Callable[[Tensor], Tensor]]
) -> list[Float[Tensor, "2 _"]]:
    """For each site, the gap in what its reader gives, at the prompt and over the reply. Only sums are kept."""
    rows = [*sides.with_it, *sides.without_it]
    # After a finished answer, one side may say nothing. The other side's mean alone is no difference.
    both_reply = all(any(row.opening for row in side) for side in sides)
    weights = _read_weights(sides.with_it, 1, both_reply) + _read_weights(sides.without_it, -1, both_reply)

    def weighted_sum(reader: Callable[[Tensor], Tensor], weight: Tensor, values: Tensor) -> Float[Tensor, "2 _"]:
        parts = zip(weight.split(READS_AT_ONCE), values.split(READS_AT_ONCE), strict=True)
        return reduce(torch.add, (own.T @ reader(part).float() for own, part in parts))

    def read(batch: ForcedBatch) -> list[Tensor]:
        weight = torch.tensor([pair for row in weights[batch.part] for pair in row], device=subject.engine.device)
        seen = batch.run({site: partial(weighted_sum, reader, weight) for site, reader in readers.items()}).seen
        return [seen[site].cpu() for site in readers]

    batches = subject.engine.teacher_force([[row] for row in rows], read, "screening", readers)
    totals = next(batches)
    for sums in batches:
        totals = [total + more for total, more in zip(totals, sums, strict=True)]
    if not all(total.isfinite().all() for total in totals):
        raise ValueError("The contrast prompts gave activations that are not finite. Load the model in a wider dtype.")
    return totals


def _read_weights(rows: Sequence[Row], sign: int, reads_reply: bool) -> list[list[tuple[float, float]]]:
    """For each read of each row, its weight in the prompt's mean and in the reply's.

    Every prompt counts equally, however long its reply.
    """
    replied = sum(bool(row.opening) for row in rows)
    weights = []
    for row in rows:
        at_prompt = [(sign / len(rows), 0.0)]
        in_reply = [(0.0, sign / replied / len(row.opening) if reads_reply else 0.0) for _ in row.opening]
        weights.append(at_prompt + in_reply)
    return weights
