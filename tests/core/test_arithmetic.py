"""The paper's arithmetic."""

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import tl_window as tw
from tl_window.core.batching import even_batches
from tl_window.core.replies import ends_in_loop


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


@given(st.lists(st.integers(0, 1), max_size=14), st.integers(3, 9))
def test_a_loop_is_found_where_some_end_repeats_itself_three_times(tokens, length):
    ends = [tokens[start:] for start in range(len(tokens) - length + 1)]
    looping = any(end == (end[:period] * 14)[: len(end)] for end in ends for period in range(1, len(end) // 3 + 1))
    assert ends_in_loop(tokens, length) == looping
