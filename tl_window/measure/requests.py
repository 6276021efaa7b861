"""The pipeline's first step: from requests to replies."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from tl_window.core.arguments import checked
from tl_window.core.checks import check_count, check_rows
from tl_window.core.doses import Dose, Pin, as_doses, mode_of
from tl_window.core.prompts import Prompts, as_prompts
from tl_window.core.replies import Reply, StopReason, Tokens
from tl_window.core.sampling import GREEDY, Sampling
from tl_window.core.targets import Target, expert_of
from tl_window.engine import Edit, Row, Site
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
    sampling: Sampling = GREEDY,
    *,
    loop_length: int = 0,
    keep_undosed: bool = False,
) -> list[Reply]:
    """Each request's reply, with the residual's cosine to the write of its first dose."""
    if any(len(request.opening) >= horizon for request in requests):
        raise ValueError(f"The forced opening fills the horizon of {horizon} tokens. Raise the horizon.")
    rows = rows_for(subject, prompt_ids, requests)
    return subject.engine.generate(rows, horizon, sampling, loop_length=loop_length, keep_undosed=keep_undosed)


def rows_for(subject: Subject, prompt_ids: Sequence[Tokens], requests: Sequence[Request]) -> list[Row]:
    """Requests in the engine's terms."""

    @cache
    def edits(doses: tuple[Dose | Pin, ...], prompt: Tokens) -> tuple[Edit, ...]:
        return subject.edits(doses, prompt)

    @cache
    def write_of(target: Target) -> Edit:
        return Edit(Site("resid", target.layer), target, 1.0, subject.vector(target))

    def row(request: Request) -> Row:
        prompt, doses = prompt_ids[request.prompt], request.doses
        names_positions = any(dose.positions for dose in doses)
        return Row(
            prompt,
            edits(doses, prompt if names_positions else ()),
            request.opening,
            cosine_with=write_of(doses[0].target) if doses else None,
            routed_to=_dosed_expert(doses[0]) if doses else None,
            draw=request.draw,
        )

    return [row(request) for request in requests]


def _dosed_expert(dose: Dose | Pin) -> tuple[int, int] | None:
    """The layer and number of the expert in which a dose changes an activation, if there is one."""
    expert = expert_of(dose.target)
    return None if expert is None or mode_of(dose) == "inject" else (dose.target.layer, expert)


@checked
def generate(
    subject: Subject,
    prompts: Prompts,
    doses: Dose | Pin | Iterable[Dose | Pin] = (),
    horizon: int = 32,
    *,
    opening: str = "",
    system: str | None = None,
    temperature: float = 0,
    top_p: float = 1,
    samples: int = 1,
    seed: int = 0,
) -> list[str]:
    """Each prompt's reply of up to `horizon` tokens, under a `Dose`, a `Pin`, or a list that act at once.

    `opening` is forced at the start of every reply, and counts toward the horizon. Replies are greedy unless the
    `temperature` is above 0. The list then has `samples` draws for the first prompt, then for the second, and so on.
    """
    given = as_doses(doses)
    check_count("horizon", horizon)
    if not isinstance(opening, str):
        raise TypeError("opening is one text, for every prompt. For one each, end each chat with the assistant's turn.")
    sampling = Sampling.of(temperature, top_p, samples, seed)
    ids = subject.encode(as_prompts(prompts), horizon, system)
    check_rows(len(ids) * samples)
    forced = [subject.engine.tokenizer.encode_reply(prompt, opening) if opening else () for prompt in ids]
    requests = []
    drawn: Counter[Tokens] = Counter()  # a prompt that is listed twice gets new draws
    for i, prompt in enumerate(ids):
        requests += [Request(i, given, drawn[prompt] + draw, forced[i]) for draw in range(samples)]
        drawn[prompt] += samples
    replies = generate_replies(subject, ids, requests, horizon, sampling)
    if any(reply.stop == StopReason.NON_FINITE for reply in replies):
        raise FloatingPointError(
            "The model's logits were not finite under these doses. Lower them, or use a wider dtype."
        )
    return [reply.text for reply in replies]
