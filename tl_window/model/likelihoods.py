"""How likely the model finds given replies."""

from collections.abc import Sequence

from tl_window.core.replies import Tokens
from tl_window.core.stats import Floats
from tl_window.engine import Edit, ForcedBatch, Row
from tl_window.model.subject import Subject


def forced(prompt: Tokens, reply: Tokens, edits: tuple[Edit, ...] = ()) -> Row:
    """A row that is read wherever it would give one of the reply's tokens."""
    return Row(prompt, edits, reply, reads=tuple(range(len(reply))))


def log_probs(subject: Subject, rows: Sequence[Row], description: str) -> list[Floats]:
    """For each row from `forced`, the log-probability of each of its reply's tokens, in nats."""

    def read(batch: ForcedBatch) -> list[Floats]:
        nats = batch.run().log_probs([token for row in batch.rows for token in row.opening]).double().cpu()
        return [own.numpy() for own in nats.split([len(row.opening) for row in batch.rows])]

    return [own for batch in subject.engine.teacher_force([[row] for row in rows], read, description) for own in batch]
