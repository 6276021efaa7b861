"""`describe`, against `run_with_cache` and the plain model's own weights."""

import pandas as pd
import pytest
import tiny
import torch
from checks import assert_same
from tiny import CONTROLLER, PROMPTS

import tl_window as tw
from tl_window.engine import Row
from tl_window.studies.contexts import TEXTS_AT_ONCE, activities

N = tw.Neuron(1, 7)
TEMPLATE_TOKENS = len("<u:")  # a BOS, and the user's marker


@torch.no_grad()
def cached(subject, ids, name):
    return subject.model.run_with_cache(torch.tensor([ids], device=tiny.DEVICE))[1][name][0].cpu()


def test_contexts_and_the_range_are_those_of_run_with_cache(case):
    subject, ids = case.subject, case.subject.encode(PROMPTS)
    found = tw.describe(subject, N, PROMPTS, horizon=5, k=3)
    replies = subject.engine.generate(list(map(Row, ids)), 5)
    name = "blocks.1.mlp.hook_post"
    whole = [cached(subject, own + reply.tokens, name)[:, N.index] for own, reply in zip(ids, replies, strict=True)]
    start = next(i for i, column in enumerate(zip(*ids, strict=False)) if len(set(column)) > 1)
    places = {
        "prompt": [values[start : len(own)] for own, values in zip(ids, whole, strict=True)],
        "reply": [values[len(own) :] for own, values in zip(ids, whole, strict=True)],
    }
    contexts, ranges = found.tables["contexts"], found.to_frame().set_index("place")
    for place, parts in places.items():
        values = torch.cat(parts)
        expected = [len(values), values.min(), values.mean(), values.max(), values.max() / subject.budget(N)]
        assert list(ranges.loc[place, ["tokens", "lowest", "mean", "highest", "g_highest"]]) == pytest.approx(
            list(map(float, expected)), abs=1e-3
        )
        for sign in (1, -1):
            peaks = sorted((float((sign * part).max()) for part in parts if len(part)), reverse=True)
            ours = contexts[(contexts.place == place) & (contexts["sign"] == sign)]
            assert list(sign * ours.activation) == pytest.approx([peak for peak in peaks[:3] if peak > 0], abs=1e-3)
    for row in contexts.itertuples():
        assert row.activation == pytest.approx(float(whole[row.text_index][row.position]), abs=1e-3)
        token = (ids[row.text_index] + replies[row.text_index].tokens)[row.position]
        assert row.token == subject.model.tokenizer.decode([token])


@torch.no_grad()
def test_promoted_tokens_are_the_write_through_the_last_norms_gain_and_the_unembedding(case):
    base, write = case.plain.base_model, tiny.write_of(case.plain, N)
    norm = next(getattr(base, name) for name in ("norm", "ln_f", "final_layer_norm") if hasattr(base, name))
    gain = 1 + norm.weight if case.family in ("gemma2", "gemma3", "qwen3_5") else norm.weight
    seen = write - write.mean() if case.family in tiny.LAYER_NORM else write
    logits = case.plain.get_output_embeddings().weight @ (gain * seen)
    promoted = tw.describe(case.subject, N, ["Hi"], horizon=0, k=5).tables["promoted"]
    assert list(promoted.token_id) == [*logits.topk(5).indices.tolist(), *(-logits).topk(5).indices.tolist()]
    assert list(promoted["sign"] * promoted.logit > 0) == [True] * 10


def test_a_directions_activation_is_the_multiple_of_it_in_the_residual(llama):
    subject, vector = llama.subject, torch.arange(32.0) % 5
    resid = cached(subject, subject.encode(PROMPTS[1:2])[0], "blocks.2.hook_resid_post")[TEMPLATE_TOKENS:]
    (row,) = tw.describe(subject, tw.Direction(2, vector), PROMPTS[1], horizon=0).to_frame().itertuples()
    along = resid @ vector / vector.norm()
    assert row.highest == pytest.approx(float(along.max() / vector.norm()), abs=1e-4)
    assert row.g_lowest == pytest.approx(float(along.min() / subject.norms[2]), abs=1e-4)


def test_the_planted_controller_fires_on_its_cue_and_shouts_on_one_sign(planted, tmp_path):
    found = tw.describe(planted, CONTROLLER, (text for text in ["ab", "cd!e"]))
    assert found.tables["contexts"][["place", "token", "text_index"]].to_numpy().tolist() == [["prompt", "!", 1]]
    replies = found.tables["replies"]
    assert set(replies.g[replies.reply.str.isupper()] > 0) == {True} and replies.g.min() == -replies.g.max()
    found.save(tmp_path / "card")
    assert_same(back := tw.read(tmp_path / "card"), found)
    assert repr(back) == repr(found) and "cd!e" in repr(back)


def test_a_neuron_that_never_fires_still_has_a_card(planted):
    found = tw.describe(planted, "L0/F1")
    assert found.tables["contexts"].empty and "over 48 texts" in found._repr_html_() and "promotes" in repr(found)


def test_texts_are_read_a_batch_at_a_time_and_only_the_strongest_are_kept(planted):
    before, waiting = planted.engine.passes["forward"], []

    def texts():
        for number in range(4 * TEXTS_AT_ONCE):
            waiting.append(number - (planted.engine.passes["forward"] - before))
            yield f"text {number}!"

    (activity,) = activities(planted, [CONTROLLER], texts(), horizon=0, n=10)
    assert max(waiting) < TEXTS_AT_ONCE and (activity.texts, len(activity.contexts())) == (len(waiting), 10)


def test_targets_that_are_read_together_get_what_each_gets_alone(llama):
    subject = llama.subject
    targets = [tw.Neuron(1, 3), tw.Direction(1, subject.vector("L0/F2")), tw.Neuron(0, 7), tw.Neuron(1, 4)]
    for target, together in zip(targets, activities(subject, targets, tiny.PROMPTS, 3, 2), strict=True):
        (alone,) = activities(subject, [target], tiny.PROMPTS, 3, 2)
        pd.testing.assert_frame_equal(together.ranges(), alone.ranges())
