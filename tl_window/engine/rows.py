"""What the engine is given: rows, each a prompt's tokens with the edits made to the model."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from jaxtyping import Float
from torch import Tensor

from tl_window.core.replies import Tokens, UndosedResiduals

FOREVER = 2**62


class Site(NamedTuple):
    """The residual that leaves a block (`resid`), or the block's neuron activations (`mlp`).

    In a mixture these are every expert's in a row, each times its routing weight; `routing` has those weights alone.
    The fast route can also watch a residual before the edits to it (`unedited`), and the other route any `hook` point,
    by its `name`.
    """

    kind: Literal["resid", "mlp", "routing", "unedited", "hook"]
    layer: int
    name: str = ""

    @property
    def first_block(self) -> int:
        """The first block whose work an edit here changes."""
        return self.layer + 1 if self.kind == "resid" else self.layer


@dataclass(frozen=True)
class Edit:
    """A dose in raw units: add `amount` times `vector` to the residual, or `amount` to the neuron numbered `source`.

    On the residual, `source` tells vectors apart. `pin` replaces the neuron's activation. `start` and `stop` are
    reply steps; step 0 is the last prompt token.
    """

    site: Site
    source: Hashable
    amount: float
    vector: Float[Tensor, "d_model"] | None = field(default=None, compare=False)
    pin: bool = False
    start: int | None = None
    stop: int | None = None


@dataclass(frozen=True)
class Row:
    """A prompt, its edits, and the reply tokens that are forced on it.

    A teacher-forced pass reads the steps in `reads`. A reply reports the residual's cosine with `cosine_with`,
    and how often its steps are `routed_to` an expert, which is given by its layer and number.
    Under sampling, `draw` numbers the replies to one prompt.
    If `undosed` covers the opening of a row with no edits, those tokens may skip the blocks below, unwatched.
    """

    prompt: Tokens
    edits: tuple[Edit, ...] = ()
    opening: Tokens = ()
    reads: tuple[int, ...] = ()
    cosine_with: Edit | None = None
    routed_to: tuple[int, int] | None = None
    draw: int = 0
    undosed: UndosedResiduals | None = field(default=None, compare=False)

    @property
    def positions(self) -> list[int]:
        """The positions that are read: by default the last one."""
        steps = self.reads or (len(self.opening),)
        return [len(self.prompt) - 1 + step for step in steps]

    @property
    def tokens(self) -> Tokens:
        """The tokens to run, which end at the last position that is read."""
        return (self.prompt + self.opening)[: max(self.positions) + 1]

    @property
    def entry_block(self) -> int:
        """The first block that the opening's tokens must run."""
        if self.undosed is None or self.edits:
            return 0
        opening = self.tokens[len(self.prompt) :]
        is_covered = len(opening) > 0 and self.undosed.tokens[: len(opening)] == opening
        return self.undosed.block if is_covered else 0

    def undosed_at(self, position: int, count: int) -> Float[Tensor, "count d_model"]:
        """The kept residuals of `count` of the opening's tokens, from a position on."""
        assert self.undosed is not None
        first = position - len(self.prompt)
        return self.undosed.resid[first : first + count]

    def span(self, edit: Edit) -> tuple[int, int]:
        """The positions at which an edit acts, end excluded."""
        last = len(self.prompt) - 1
        start = 0 if edit.start is None else last + edit.start
        stop = FOREVER if edit.stop is None else last + edit.stop
        return start, stop
