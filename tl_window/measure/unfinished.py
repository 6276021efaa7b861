"""The sweep that a store holds for a call that did not finish."""

from dataclasses import replace
from functools import cache

import pandas as pd

from tl_window.core.batching import grouped
from tl_window.core.replies import Reply
from tl_window.core.settings import Settings
from tl_window.measure.requests import Request, ScoredReply
from tl_window.measure.sweeps import TARGET_COLUMNS, UNDOSED, Sweep, in_order, sweep_table
from tl_window.storage.keys import CallKeys, ReplyKey, doses_from_text, score_key
from tl_window.storage.store import Store


def finished_so_far(settings: Settings, keys: CallKeys, store: Store) -> Sweep:
    """The stored replies to the call's prompts, undosed and under each target that it has registered.

    They have the gate's verdicts where it got to them, and no hits, since the detector may be what failed.
    """
    targets = store.targets.joined()
    if targets is None:
        targets = pd.DataFrame(columns=[*TARGET_COLUMNS, "key"])
    names = {(row.key, row.mode): row.target for row in targets.itertuples()}
    prompt_numbers = grouped(range(len(keys.prompts)), keys.prompts.__getitem__)
    schedule = settings.start, None, list(settings.positions or ())

    @cache
    def label(doses: str) -> tuple[str, float] | None:
        """The target's name and g, if these doses are of the kind that the call gives."""
        given = doses_from_text(doses)
        if not given:
            return UNDOSED
        dose, *others = given
        is_on_schedule = (dose.start, dose.stop, list(dose.positions)) == schedule
        if others or not is_on_schedule or (dose.target, dose.mode) not in names:
            return None
        return names[dose.target, dose.mode], dose.amount

    def is_wanted(key: ReplyKey) -> bool:
        decoded_alike = key.horizon == settings.behavior.horizon and key.loop_length in (0, keys.loop_length)
        drawn_alike = key.sampling == settings.sampling.key and key.draw < settings.sampling.samples
        is_asked = key.prompt in prompt_numbers and not key.opening and label(key.doses) is not None
        return decoded_alike and drawn_alike and is_asked

    replies: dict[ReplyKey, Reply] = {}
    for key, reply in store.all_replies(is_wanted):
        if key.loop_length or key.uncut() not in replies:  # the call itself takes a cut reply before a whole one
            replies[key.uncut()] = reply

    scored, labels = [], []
    for key, reply in replies.items():
        coherent = store.kept_verdict(score_key(keys.gate, key.prompt, reply))
        for number in prompt_numbers[key.prompt]:
            scored.append(ScoredReply(Request(number, draw=key.draw), reply, coherent, hit=None))
            labels.append(label(key.doses) or UNDOSED)
    table = sweep_table(scored, settings, labels)

    unscored = settings.with_behavior(replace(settings.behavior, detect=None))
    begun = targets[targets.target.isin(table.target)].drop(columns="key")
    is_undosed = table.target == ""
    sweep = in_order(table[~is_undosed], table[is_undosed], begun, unscored)
    if (scanned := store.scanned.joined()) is not None:
        sweep.tables["scanned"] = scanned
    return sweep
