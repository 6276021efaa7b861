"""The geometry of a dose: how far a write turns the residual stream."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn.functional import cosine_similarity


def drive(g: ArrayLike, c0: ArrayLike = 0.0) -> NDArray[np.float64] | float:
    """The signed cosine between residual and write at dose `g` (in budgets), from baseline cosine `c0`.

    With `c0 = 0` this is the paper's drive curve g/√(1+g²), which we call the nominal cosine.
    """
    g, c0 = np.asarray(g, float), np.asarray(c0, float)
    return (c0 + g) / np.sqrt(1 + 2 * c0 * g + g**2)


def dose_at(cosine: ArrayLike) -> NDArray[np.float64] | float:
    """The dose g, in budgets, whose nominal cosine is `cosine`."""
    cosine = np.asarray(cosine, float)
    return cosine / np.sqrt(1 - cosine**2)


def nominal_cosine(measured: ArrayLike, c0: ArrayLike) -> NDArray[np.float64] | float:
    """The nominal cosine of the injection that turns the residual from `c0` to a `measured` cosine."""
    c0 = np.asarray(c0, float)
    return drive(dose_at(measured) * np.sqrt(1 - c0**2) - c0)


def signed_dose(cosine: float, sign: int) -> float:
    """The dose g at a nominal cosine, on one sign."""
    return sign * float(dose_at(cosine))


def ladder(step: float = 0.05, top: float = 0.95) -> list[float]:
    """Signed doses g, in budgets, at nominal cosines from −`top` to `top`, 0 among them."""
    if not 0 < step <= top < 1:
        raise ValueError(f"A ladder needs 0 < step <= top < 1, in cosine; got step={step}, top={top}.")
    doses = [float(dose_at(step * n)) for n in range(1, int(top / step + 1e-9) + 1)]
    return [-g for g in reversed(doses)] + [0.0] + doses


def participation_ratio(resid: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch"]:
    """How many dimensions carry the norm: 1 for a single axis, d_model for an even spread."""
    energy = resid.float().square()
    return energy.sum(-1).square() / energy.square().sum(-1)


def visible(x: Float[Tensor, "*batch d_model"], centred: bool) -> Float[Tensor, "*batch d_model"]:
    """The part of a vector that later layers can see, in fp32: LayerNorm discards the mean."""
    x = x.float()
    return x - x.mean(-1, keepdim=True) if centred else x


def alignment(
    resid: Float[Tensor, "*batch d_model"],
    write: Float[Tensor, "*#batch d_model"] | Float[Tensor, "d_model"],
    centred: bool,
) -> Float[Tensor, "*batch"]:
    """The control coordinate cos θ: the cosine between the residual and a write."""
    return cosine_similarity(visible(resid, centred), visible(write.to(resid.device), centred), dim=-1)
