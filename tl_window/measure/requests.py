"""The pipeline's first step: from requests to replies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.doses import Dose, Pin
from tl_window.core.prompts import Prompts, as_prompts
from tl_window.core.replies import Reply, StopReason, Tokens
from tl_window.engine import Row
from tl_window.model.subject import Subject


@dataclass(frozen=True, slots=True)
class Request:
    """One reply to get: to the prompt numbered `prompt`, under `doses` that act at once, after a forced `opening`.

    `draw` numbers the replies to the same prompt and doses. Greedy decoding has only draw 0.
    """

    prompt: int
    doses: tuple[Dose | Pin, ...] = ()
    draw: int = 0
    opening: Tokens = ()


@dataclass(frozen=True, slots=True)
class ScoredReply:
    """A reply with the gate's verdict and the detector's. Either is None where it has none."""

    request: Request
    reply: Reply
    coherent: bool | None
    hit: bool | None

    @property
    def controlled(self) -> bool:
        return bool(self.coherent and self.hit)


def generate_replies(
    subject: Subject,
    prompt_ids: Sequence[Tokens],
    requests: Sequence[Request],
    horizon: int,
    *,
    loop_length: int = 0,
    keep_undosed: bool = False,
) -> list[Reply]:
    """Each request's reply, with the residual's cosine to the write of its first dose."""
    if any(len(request.opening) >= horizon for request in requests):
        raise ValueError(f"The forced opening fills the horizon of {horizon} tokens. Raise the horizon.")
    rows = rows_for(subject, prompt_ids, requests)
    return subject.engine.generate(rows, horizon, loop_length=loop_length, keep_undosed=keep_undosed)


def rows_for(subject: Subject, prompt_ids: Sequence[Tokens], requests: Sequence[Request]) -> list[Row]:
    """Requests in the engine's terms."""
    distinct = {request.doses for request in requests}
    edits = {doses: subject.edits(doses) for doses in distinct}
    first_write = {doses: subject.edit(Dose(doses[0].target, 1.0)) for doses in distinct if doses}
    return [
        Row(
            prompt_ids[request.prompt],
            edits[request.doses],
            request.opening,
            cosine_with=first_write.get(request.doses),
        )
        for request in requests
    ]


@checked
def generate(
    subject: Subject,
    prompts: Prompts,
    doses: Dose | Pin | Iterable[Dose | Pin] = (),
    horizon: int = 32,
    *,
    opening: str = "",
    system: str | None = None,
) -> list[str]:
    """Each prompt's greedy reply of up to `horizon` tokens, under a `Dose`, a `Pin`, or a list that act at once.

    `opening` is forced at the start of every reply, and counts toward the horizon.
    """
    given = tuple(doses) if isinstance(doses, Iterable) else (doses,)
    if not all(isinstance(dose, Dose | Pin) for dose in given):
        raise TypeError(f'{doses!r:.80} is not a dose. Pass tw.Dose("L21/F2122", g=-0.4), a tw.Pin, or a list of them.')
    check_count("horizon", horizon)
    if not isinstance(opening, str):
        raise TypeError("opening is one text, for every prompt. For one each, end each chat with the assistant's turn.")
    ids = subject.encode(as_prompts(prompts), horizon, system)
    forced = [subject.engine.tokenizer.encode_reply(prompt, opening) if opening else () for prompt in ids]
    replies = generate_replies(subject, ids, [Request(i, given, opening=own) for i, own in enumerate(forced)], horizon)
    if any(reply.stop == StopReason.NON_FINITE for reply in replies):
        raise FloatingPointError(
            "The model's logits were not finite under these doses. Lower them, or use a wider dtype."
        )
    return [reply.text for reply in replies]
