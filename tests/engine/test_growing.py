"""The bookkeeping of a batch, against the same worked out row by row."""

import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from tiny import PROMPTS

from tl_window import engine
from tl_window.engine import Edit, Row, Site
from tl_window.engine.growing import GrowingReplies
from tl_window.engine.packed.trie import BLANK, Trie

END = 2


def is_looping(tokens, length):
    ends = [tokens[start:] for start in range(len(tokens) - length + 1)]
    return any(end == (end[:period] * 14)[: len(end)] for end in ends for period in range(1, len(end) // 3 + 1))


def alone(offered, forced, loop_length):
    for length in range(forced, len(offered)):
        if offered[length] == END:
            return offered[:length], "end"
        if length + 1 < len(offered) and is_looping(offered[: length + 1], loop_length):
            return offered[: length + 1], "collapse"
    return offered, "horizon"


offers = st.tuples(*[st.integers(0, 1)] * 3, *[st.sampled_from([0, 1] * 9 + [END])] * 11)


@settings(max_examples=200)
@given(st.lists(st.tuples(offers, st.integers(0, 3)), min_size=1, max_size=5), st.integers(3, 9))
def test_a_reply_stops_at_its_end_token_or_once_some_end_repeats_itself_three_times(rows, loop_length):
    offered = np.array([tokens for tokens, _ in rows])
    growing = GrowingReplies([tokens[:forced] for tokens, forced in rows], 14, {END}, loop_length)
    live = np.arange(len(rows))
    while len(live):
        live = growing.extend(live, offered[live, growing.lengths[live]])
    found = [(growing.tokens_of(i), growing.stops[i]) for i in range(len(rows))]
    assert found == [alone(tokens, forced, loop_length) for tokens, forced in rows]


edits = st.builds(
    Edit,
    st.builds(Site, st.just("resid"), st.integers(0, 1)),
    st.just("v"),
    st.sampled_from([1.0, 2.0]),
    start=st.sampled_from([None, 0, 1]),
    stop=st.sampled_from([None, 2]),
)
prompts = st.lists(st.integers(0, 1), min_size=1, max_size=4).map(tuple)


@settings(max_examples=200)
@given(st.lists(st.tuples(prompts, st.lists(edits, max_size=1), st.integers(0, 1)), min_size=1, max_size=6))
def test_tokens_share_a_node_exactly_where_their_text_and_the_doses_below_are_the_same(cases):
    rows = [Row(prompt, tuple(own)) for prompt, own, _ in cases]
    texts = [(*prompt, following) for prompt, _, following in cases]
    trie, live = Trie(rows, 5), np.arange(len(rows))

    def state(row, position, block):
        below = [edit for edit in rows[row].edits if edit.site.first_block <= block]
        doses = [[edit for edit in below if place in range(*rows[row].span(edit))] for place in range(position + 1)]
        return texts[row][: position + 1], doses

    for tokens in ([row.prompt + (BLANK,) * (4 - len(row.prompt)) for row in rows], [text[-1:] for text in texts]):
        for block, nodes in zip(trie.starts, trie.extend(live, np.array(tokens)), strict=True):
            states = [state(*place, block) for place in zip(nodes.token_row, nodes.token_position, strict=True)]
            assert nodes.first[nodes.of_token].tolist() == [states.index(own) for own in states]


ENGINE = str(Path(engine.__file__).parent)


def lines_run(job):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(ENGINE) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        job()
    finally:
        sys.settrace(previous)
    return count


def test_a_decode_step_runs_no_more_python_for_more_rows(llama, monkeypatch):
    subject = llama.subject
    monkeypatch.setattr(subject.engine.tokenizer, "end_tokens", frozenset())
    monkeypatch.setattr(subject.engine.tokenizer, "cuts", lambda text, tokens: ())  # it comes after the last step
    (prompt,) = subject.encode(PROMPTS[:1])

    def lines_in_four_steps(n_rows):
        doses = [Edit(Site("resid", 1), "v", 1.0 + i, subject.vector("L1/F7")) for i in range(n_rows)]
        rows = [Row(prompt, (dose,), cosine_with=dose) for dose in doses]
        subject.engine.generate(rows, 6)
        short, long = (lines_run(lambda h=h: subject.engine.generate(rows, h, loop_length=6)) for h in (2, 6))
        return long - short

    assert lines_in_four_steps(300) == pytest.approx(lines_in_four_steps(3), rel=0.05)
