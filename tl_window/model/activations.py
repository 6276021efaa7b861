"""What the model computes on given text, with or without a dose."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.doses import Dose, Pin
from tl_window.core.geometry import alignment
from tl_window.core.targets import Branch, Neuron
from tl_window.engine import ForcedBatch, Row, Site
from tl_window.model.subject import Subject

SAMPLED_REPLIES = 4  # of the calibration's, on which a dose's effect is measured


def values_at(subject: Subject, rows: Sequence[Row], sites: Sequence[Site]) -> dict[Site, Tensor]:
    """Each site's values `[read d]` at the positions that the rows read, in fp32 on the CPU."""

    def read(batch: ForcedBatch) -> dict[Site, Tensor]:
        return batch.run(dict.fromkeys(sites, Tensor.cpu)).seen

    groups = [[row] for row in rows] if sites else []
    batches = list(subject.engine.teacher_force(groups, read, "reading activations", sites))
    return {site: torch.cat([seen[site] for seen in batches]).float() for site in sites}


def site_of(subject: Subject, neuron: Neuron) -> tuple[Site, int]:
    """Where a neuron's activation is read, and which column there is its own."""
    return Site("mlp", neuron.layer), subject.engine.sizes.column(neuron)


def residuals_by_group(
    subject: Subject, groups: Sequence[Sequence[Row]], layers: Sequence[int], description: str
) -> Iterator[Float[Tensor, "read d_model"]]:
    """Each group's residuals as they leave its own layer. All groups must read equally many positions."""

    def read(batch: ForcedBatch) -> list[Tensor]:
        sites = [Site("resid", layer) for layer in layers[batch.part]]
        seen = batch.run(dict.fromkeys(sites, Tensor.cpu)).seen
        return [seen[site].chunk(len(sites))[i].float() for i, site in enumerate(sites)]

    for residuals in subject.engine.teacher_force(groups, read, description):
        yield from residuals


def measure_cosines(subject: Subject, doses: Sequence[Dose | Pin]) -> list[float]:
    """Under each dose, the residual's mean cosine with the dosed write, on generic replies."""
    sample = subject.generic[:SAMPLED_REPLIES]
    groups = [[replace(row, edits=subject.edits([dose])) for row in sample] for dose in doses]
    residuals = residuals_by_group(subject, groups, [dose.target.layer for dose in doses], "measuring cosines")
    return [
        float(alignment(resid, subject.vector(dose.target), subject.engine.sizes.centred).mean())
        for resid, dose in zip(residuals, doses, strict=True)
    ]


def drive_limits(subject: Subject, branches: Sequence[Branch]) -> list[float]:
    """The largest cosine to which each neuron can drive the residual by its own activation, on its sign."""
    largest_activation = torch.finfo(subject.engine.dtype).max / 8
    doses = [
        Dose(branch.target, branch.sign * min(1e3, largest_activation / subject.budget(branch.target)), "neuron")
        for branch in branches
    ]
    return [branch.sign * cosine for branch, cosine in zip(branches, measure_cosines(subject, doses), strict=True)]
