"""Sampled replies: their probabilities, their seeds, and their intervals."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers as hf
from checks import assert_same, counting
from hypothesis import given, strategies as st
from scipy.stats import binomtest, chisquare
from tiny import CONTROLLER, PROMPTS, shouting

import tl_window as tw
from tl_window.core.sampling import Sampling
from tl_window.engine import Row

DOSE = tw.Dose("L1/F7", 0.6)
WARM = {"temperature": 0.3, "samples": 3}  # at which the planted model mostly keeps to its alphabet


@torch.no_grad()
def plain_probabilities(case, ids, temperature, top_p):
    push = DOSE.g * case.subject.budget(DOSE.target) * tiny.write_of(case.plain, DOSE.target)
    with tiny.blocks(case.plain)[DOSE.target.layer].register_forward_hook(lambda _, __, resid: resid + push):
        logits = case.plain(torch.tensor([ids])).logits[:, -1]
    warpers = hf.LogitsProcessorList([hf.TemperatureLogitsWarper(temperature), hf.TopPLogitsWarper(top_p)])
    return warpers(None, logits).double().softmax(-1)[0].numpy()


def assert_drawn_from(tokens, probabilities):
    seen, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not seen[expected == 0].any()
    common = expected >= 5
    pooled = [np.append(counts[common], counts[~common].sum()) for counts in (seen, expected)]
    assert common.sum() >= 3 and chisquare(*(counts[pooled[1] > 0] for counts in pooled)).pvalue > 0.001


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("temperature", "top_p", "fast"), [(1.0, 1.0, True), (0.5, 1.0, False), (0.6, 0.7, True), (1.5, 0.2, True)]
)
def test_two_dosed_tokens_follow_plain_transformers_probabilities(llama, temperature, top_p, fast):
    subject = llama.subject if fast else tw.calibrate(llama.subject.model, PROMPTS, fast=False)
    (ids,), ends = subject.encode(["Hi"]), sorted(subject.engine.tokenizer.end_tokens)
    rows = [Row(ids, subject.edits([DOSE]), draw=draw) for draw in range(4000)]
    replies = [
        (*own.tokens, ends[0], ends[0]) for own in subject.engine.generate(rows, 2, Sampling(temperature, top_p))
    ]
    ((commonest, _),) = Counter(own[0] for own in replies).most_common(1)
    for before in ((), (commonest,)):
        probabilities = plain_probabilities(llama, ids + before, temperature, top_p)
        probabilities[ends] = [probabilities[ends].sum(), 0]
        assert_drawn_from([own[len(before)] for own in replies if own[: len(before)] == before], probabilities)


def test_a_draw_is_the_same_alone_and_in_any_batch(case, monkeypatch):
    options = {"horizon": 8, "temperature": 1, "top_p": 0.9, "seed": 5}
    together = tw.generate(case.subject, PROMPTS[:2], DOSE, samples=3, **options)
    monkeypatch.setattr(case.subject.engine, "batch_rows", 1)
    assert tw.generate(case.subject, PROMPTS[1], DOSE, samples=2, **options) == together[3:5]
    assert len(set(together)) == 6


@pytest.mark.slow
def test_a_real_models_draws_do_not_depend_on_their_batch(smol, monkeypatch):
    options = {"doses": tw.Dose("L15/F646", 0.2), "horizon": 16, "temperature": 1, "samples": 12}
    together = tw.generate(smol, PROMPTS, **options)
    monkeypatch.setattr(smol.engine, "batch_rows", 12)
    assert tw.generate(smol, PROMPTS[1::2], **options) == together[12:24] + together[36:]


def test_another_seed_or_a_repeated_prompt_gives_other_draws(llama):
    first, again = tw.generate(llama.subject, ["Hi", "Hi"], temperature=1)
    assert len({first, again, *tw.generate(llama.subject, "Hi", temperature=1, seed=1)}) == 3


@pytest.mark.parametrize("sharp", [{"temperature": 1e-6}, {"temperature": 1e-300}, {"temperature": 1, "top_p": 1e-6}])
def test_sampling_becomes_greedy_in_the_limit(llama, sharp):
    assert tw.generate(llama.subject, PROMPTS, DOSE, 8, **sharp) == tw.generate(llama.subject, PROMPTS, DOSE, 8)


def test_a_folder_adds_draws_to_those_it_has_and_keeps_other_seeds_apart(planted, tmp_path):
    def sweep(out=tmp_path, **options):
        with counting(planted) as ran:
            return tw.sweep(planted, CONTROLLER, shouting(), 0.5, out=out, **options), ran

    assert sweep(temperature=0.3, samples=2)[1]["rollout"] == 48
    resumed, ran = sweep(**WARM)
    assert ran["rollout"] == 24 and list(resumed.to_frame().draw[:4]) == [0, 1, 2, 0]
    assert_same(resumed, sweep(out=None, **WARM)[0])
    assert_same(resumed, tw.read(tmp_path))
    assert [sweep(**other)[1]["rollout"] for other in ({}, {"temperature": 0.3, "seed": 1})] == [24, 24]

    sweep(temperature=0.3, samples=2)
    (tmp_path / "sweep.parquet").unlink()
    assert sorted(tw.read(tmp_path).to_frame().reply) == sorted(resumed.to_frame().query("draw < 2").reply)


def test_many_draws_of_the_same_prompts_do_not_narrow_an_interval(planted):
    greedy = tw.sweep(planted, CONTROLLER, shouting(), [0.2, 0.5])
    sampled = tw.sweep(planted, CONTROLLER, shouting(), [0.2, 0.5], temperature=1e-3, samples=5)
    assert len(sampled) == 5 * len(greedy)
    pd.testing.assert_frame_equal(sampled.rates(), greedy.rates(), check_dtype=False)
    edges = ["verdict", "trigger", "trigger_low", "peak", "peak_low"]
    pd.testing.assert_frame_equal(tw.windows(sampled).to_frame()[edges], tw.windows(greedy).to_frame()[edges])


def test_the_search_finds_the_planted_window_under_sampling(planted):
    found = tw.find_windows(planted, CONTROLLER, shouting(), temperature=0.005, samples=3)  # its margins are small
    best = found.best().iloc[0]
    assert (best.verdict, best.trigger) == ("open", pytest.approx(0.35, abs=0.05))
    assert set(found.sweep.to_frame().groupby(["g", "prompt_index"]).size()) == {3}


def test_a_group_detector_sees_each_prompt_once_when_rescoring_draws(planted):
    sizes = []
    counts = tw.GroupDetector(lambda prompts, replies: sizes.append(len(prompts)) or [False] * len(prompts))
    tw.sweep(planted, CONTROLLER, shouting(detect=counts), 0.5, **WARM).rescore(counts)
    assert set(sizes) == {12}


@given(st.integers(1, 500), st.floats(0, 1), st.sampled_from([0.8, 0.95]))
def test_the_wilson_interval_is_scipys(n, share, confidence):
    k = round(share * n)
    expected = binomtest(k, n).proportion_ci(confidence, "wilson")
    assert tuple(map(float, tw.stats.wilson(k, n, confidence))) == pytest.approx(tuple(expected), abs=1e-9)
