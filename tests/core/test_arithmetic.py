"""The paper's arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tl_window as tw
from tl_window.core.batching import even_batches


def test_the_participation_ratio_counts_dimensions():
    assert tw.participation_ratio(torch.tensor([[5.0, 0, 0, 0], [1, -1, 1, -1]])).tolist() == [1, 4]


@given(st.floats(-3, 3), st.floats(-0.9, 0.9))
def test_the_drive_is_the_cosine_of_two_vectors_drawn_to_scale(g, c0):
    write, resid = np.array([1.0, 0]), np.array([c0, np.sqrt(1 - c0**2)])
    dosed = resid + g * write
    assert tw.drive(g, c0) == pytest.approx(dosed @ write / np.linalg.norm(dosed))
    assert tw.dose_at(tw.drive(g)) == pytest.approx(g)


@given(st.integers(0, 200), st.integers(1, 50))
def test_even_batches_keep_every_item_in_order_and_leave_no_small_remainder(length, most):
    batches = even_batches(range(length), most)
    assert [item for batch in batches for item in batch] == list(range(length))
    assert len(batches) == len(range(0, length, most))
    assert all(max(map(len, batches)) - 1 <= len(batch) <= most for batch in batches)


def test_a_bootstrap_in_pieces_draws_what_one_piece_would(monkeypatch):
    outcomes = np.random.default_rng(0).choice([0, 1, np.nan], (3, 50))
    whole = tw.stats.resampled_rates(outcomes, 100, seed=1)
    monkeypatch.setattr(tw.stats, "WEIGHTS_AT_ONCE", 7 * 50)
    assert np.array_equal(tw.stats.resampled_rates(outcomes, 100, seed=1), whole)
    assert whole.mean(0) == pytest.approx(np.nanmean(outcomes, 1), abs=0.03)
